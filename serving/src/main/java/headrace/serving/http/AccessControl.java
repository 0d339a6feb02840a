package headrace.serving.http;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.serving.telemetry.RequestStats;
import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/** Authorises requests. Loading a model runs its code, so the management routes have stricter rules. */
public final class AccessControl {
    private static final Pattern PUBLIC_PATHS = Pattern.compile("/(health|info|(server/)?metrics|v2/health/\\w+)?");
    private static final String KEY_NAME = "keyName";
    private static final String IS_STRANGER = "isStranger";
    private static final Pattern PATH_TRAVERSAL = Pattern.compile("(?i)(\\.|%2e){2}|\\\\|%25");

    private final ServerConfig config;
    private final boolean isLocal;

    public AccessControl(ServerConfig config) {
        this.config = config;
        this.isLocal = HttpListener.isLocal(config.management());
    }

    /** The name of the request's API key. Empty if the request has no valid key. */
    public static String keyName(RoutingContext context) {
        return context.get(KEY_NAME, "");
    }

    /** Records which API key the request has. Refuses an untrusted web page, unless the page has a valid key. */
    public void identify(RoutingContext context) {
        HttpServerRequest request = context.request();
        Map<String, String> keys = new HashMap<>(config.apiKeys());
        keys.put("management", config.managementKey());
        keys.forEach((name, key) -> {
            if (hasKey(request, key)) {
                context.put(KEY_NAME, name).<RequestStats>get(RequestStats.KEY).onKey(name);
            }
        });
        // The console needs a 401 to ask for the key.
        boolean needsKey = !config.apiKeys().isEmpty() && !isPublic(context);
        if (keyName(context).isEmpty() && !needsKey && BrowserOrigins.isUntrusted(request, config.corsOrigins())) {
            throw ApiError.FORBIDDEN.because("A web page may call this server only with a key, or if"
                    + " cors_allowed_origin names its origin."
                    + " The same goes for the console, under a domain name without https.");
        }
        context.next();
    }

    /** Requires an API key where keys are configured. The management key is valid on every route. */
    public void checkKey(RoutingContext context) {
        if (config.apiKeys().isEmpty() || isPublic(context) || !keyName(context).isEmpty()) {
            context.next();
        } else {
            refuseKey(context, "server's");
        }
    }

    public void checkManagementAccess(RoutingContext context) {
        HttpServerRequest request = context.request();
        String origin = request.getHeader("origin");
        boolean allowsRemote = config.managementKey() != null || config.allowsRemoteManagement();
        String host = Objects.toString(request.getHeader("host"), "");
        boolean isRebound = !"unix".equals(config.management().scheme()) && !BrowserOrigins.isOwnHost(host);
        // A page that uses DNS rebinding is also same-origin, but cannot know the management key.
        boolean isConsole = origin != null && origin.replaceFirst("^https?://", "").equals(host)
                && (!isRebound || config.managementKey() != null);
        boolean mayRead = request.method() == HttpMethod.GET && config.corsOrigins().contains("*");
        if (origin != null && !isConsole && !config.corsOrigins().contains(origin) && !mayRead) {
            throw ApiError.FORBIDDEN.because("A web page may use this route only if cors_allowed_origin names it."
                    + " The console, under a name other than localhost, needs a management_key.");
        } else if (config.managementKey() != null && !hasKey(request, config.managementKey())) {
            refuseKey(context, "management");
        } else if (!allowsRemote && !isLocal && config.adapterFolder() != null && isAdapterRoute(context)) {
            context.put(IS_STRANGER, true).next();
        } else if (!allowsRemote && (isLocal ? isRebound : request.method() != HttpMethod.GET)) {
            throw ApiError.FORBIDDEN.because((isLocal ? "Under a name other than localhost" : "Off loopback")
                    + " this route needs a management_key, or allow_remote_management=true.");
        } else {
            context.next();
        }
    }

    /** Refuses a model's URL or an adapter's folder that is outside allowed_model_sources. */
    public void checkSource(String source) {
        List<String> allowed = config.allowedSources();
        if (allowed != null && allowed.stream().noneMatch(prefix -> isUnder(source, prefix))) {
            throw ApiError.FORBIDDEN.because(
                    "That source is not among allowed_model_sources. A path must be absolute.");
        }
    }

    /** Off loopback and without a key, only adapters that lie in open_adapter_folder may be added or changed. */
    public void checkAdapter(RoutingContext context, String source) {
        boolean isOpen = config.adapterFolder() != null && isUnder(source, config.adapterFolder())
                && (config.store() == null || !isUnder(source, config.store()));
        if (context.get(IS_STRANGER, false) && !isOpen) {
            throw ApiError.FORBIDDEN.because("Off loopback an adapter outside open_adapter_folder, or in the store,"
                    + " needs a management_key, or allow_remote_management=true.");
        }
    }

    private static boolean isAdapterRoute(RoutingContext context) {
        return context.normalizedPath().matches("/adapters(/.*)?");
    }

    private static boolean isPublic(RoutingContext context) {
        String path = context.normalizedPath();
        return path.matches("/ping/?")
                || (context.request().method() != HttpMethod.POST && PUBLIC_PATHS.matcher(path).matches());
    }

    private static boolean isUnder(String source, String prefix) {
        if (!prefix.startsWith("/")) {
            return (source + "/").startsWith(prefix + "/") && !PATH_TRAVERSAL.matcher(source).find();
        }
        try {
            File file = source.startsWith("file:") ? new File(URI.create(source)) : new File(source);
            return file.isAbsolute() && realPath(file).startsWith(realPath(new File(prefix)));
        } catch (IOException | IllegalArgumentException e) {
            return false;
        }
    }

    private static Path realPath(File file) throws IOException {
        return file.getCanonicalFile().toPath();
    }

    private static boolean hasKey(HttpServerRequest request, String key) {
        String bearer = Objects.toString(request.getHeader("authorization"), "").replaceFirst("(?i)^bearer +", "");
        return key != null && Stream.of(bearer, Objects.toString(request.getHeader("x-api-key"), ""))
                .anyMatch(given -> MessageDigest.isEqual(given.getBytes(ISO_8859_1), key.getBytes(UTF_8)));
    }

    private static void refuseKey(RoutingContext context, String kind) {
        context.response().putHeader("www-authenticate", "Bearer");
        String advice = "Send it as `Authorization: Bearer KEY`, or as `x-api-key`.";
        ApiError.NO_KEY.send(context, "The " + kind + " key is missing or wrong. " + advice);
    }
}
