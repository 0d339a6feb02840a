package headrace.serving;

import headrace.serving.reports.Reports;
import headrace.wlm.ModelSource;
import headrace.wlm.frames.Setting;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;

/** What the frontend starts from. The {@code headrace} command makes it from flags, variables and files: launch.py. */
record Launch(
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
        Map<Refusal, Integer> statuses,
        boolean failsFast,
        boolean ignoresFailedModels,
        Reports.Plan reports,
        String gatewaySecret) {
    /** For the scheme "unix", the host is the socket's path. */
    record Address(String scheme, String host, int port) {}

    /** A "pem" key with its certificate, or a "pkcs12" or "jks" keystore with its password. */
    record Tls(String kind, byte[] key, byte[] certificate, String password) {}

    /** {@code own} settings rank highest. The name and the version may be null. */
    ModelSource source(String url, String name, String version, List<Setting> own) {
        return new ModelSource(url, name, version, defaults, Stream.concat(overrides.stream(), own.stream()).toList());
    }
}
