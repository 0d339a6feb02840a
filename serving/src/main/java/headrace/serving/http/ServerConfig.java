package headrace.serving.http;

import headrace.serving.telemetry.Telemetry;
import headrace.wlm.ModelSource;
import headrace.wlm.frames.Setting;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** The frontend's settings, which launch/plan.py builds from flags, environment variables and files. */
public record ServerConfig(
        String python,
        List<ModelSource> models,
        ModelSource fallback,
        String store,
        List<Setting> defaults,
        List<Setting> overrides,
        Address inference,
        Address management,
        boolean sharesAddress,
        Tls tls,
        boolean allowsRemoteManagement,
        String adapterFolder,
        int maxBodyBytes,
        String requestIdHeader,
        Map<String, String> apiKeys,
        String managementKey,
        List<String> allowedSources,
        int maxConnections,
        int clientSeconds,
        int graceSeconds,
        List<String> corsOrigins,
        Map<String, String> corsHeaders,
        Map<ApiError, Integer> statuses,
        boolean failsFast,
        boolean ignoresFailedModels,
        Telemetry.Config reports,
        String gatewaySecret) {
    /** For the scheme "unix", the host is the socket's path. */
    public record Address(String scheme, String host, int port) {}

    /** A "pem" key with its certificate, or a "pkcs12" or "jks" keystore with its password. */
    public record Tls(String kind, byte[] key, byte[] certificate, String password) {}

    /** The {@code explicit} settings take precedence over all others. The name and the version may be null. */
    public ModelSource source(String url, String name, String version, List<Setting> explicit) {
        return new ModelSource(
                url, name, version, defaults, Stream.concat(overrides.stream(), explicit.stream()).toList());
    }
}
