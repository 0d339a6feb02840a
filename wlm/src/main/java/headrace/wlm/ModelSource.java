package headrace.wlm;

import headrace.wlm.frames.Setting;
import java.io.File;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;
import java.util.regex.Pattern;

/** A model as the user named it. serving.properties overrides only {@code defaults}. The version may be null. */
public record ModelSource(String url, String name, String version, List<Setting> defaults, List<Setting> overrides) {
    static final int MAX_NAME_LENGTH = 256;
    static final Pattern ONE_FILE = Pattern.compile("(?i)\\.(zip|tar\\.gz|tgz|tar|mar|gguf|onnx)$");

    public ModelSource {
        name = name == null ? nameOf(url) : name;
        String label = name + Objects.toString(version, "");
        if (name.isBlank() || label.length() > MAX_NAME_LENGTH || label.chars().anyMatch(Character::isISOControl)) {
            throw new LoadException("A model's name, with its version, must be one line of 1 to 256 characters.");
        }
    }

    /** For logs and listings: a URL may carry a password, or a signature in its query. */
    public String shownUrl() {
        return withoutSecrets(url);
    }

    public String label() {
        return version == null ? name : name + ":" + version;
    }

    /** The last part of a path or URL. A Hub id is its own name. */
    private static String nameOf(String url) {
        boolean isPath = new File(url).exists();
        if (!isPath && !url.matches("(?s)([/~.]|\\w+:/).*")) {
            return url;
        }
        String path = isPath ? Path.of(url).toAbsolutePath().normalize().toString() : withoutSecrets(url);
        String last = ONE_FILE.matcher(path.replaceAll("/+$", "").replaceAll("(?s).*/", "")).replaceFirst("");
        return last.isEmpty() ? "model" : last;
    }

    private static String withoutSecrets(String url) {
        return url.contains("://") ? url.replaceAll("(?s)(?<=//)[^/]*@|\\?.*", "") : url;
    }
}
