package headrace.wlm.settings;

import java.io.IOException;
import java.io.StringReader;
import java.nio.charset.CharacterCodingException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Properties;

/** Reads serving.properties. */
public final class PropertiesFile {
    private PropertiesFile() {}

    /** The entries in the file's order, which decides between two spellings of one key. */
    public static List<Setting> read(Path file) {
        List<Setting> entries = new ArrayList<>();
        Properties recorder = new Properties() {
            @Override
            public Object put(Object key, Object value) {
                return entries.add(new Setting((String) key, (String) value, file.toString()));
            }
        };
        try {
            recorder.load(new StringReader(Files.readString(file).replaceFirst("^\uFEFF", "")));
        } catch (CharacterCodingException e) {
            throw new ConfigException(file + ": the file is not UTF-8 text; save it as UTF-8");
        } catch (IllegalArgumentException e) {
            throw new ConfigException(file + ": \\u must be followed by four hex digits; write a backslash as \\\\");
        } catch (IOException e) {
            throw new ConfigException(file + ": cannot be read: " + e);
        }
        return entries;
    }
}
