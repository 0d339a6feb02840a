package headrace.serving;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.serving.reports.Receipt;
import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.HashMap;
import java.util.Map;
import java.util.Objects;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/** Decides who may call what. Loading a model runs its code, so management has the stricter rules. */
final class Access {
    private static final Pattern WITHOUT_KEY = Pattern.compile("/(health|info|(server/)?metrics|v2/health/\\w+)?");
    private static final String KEY_NAME = "keyName";
    private static final Pattern LEAVES_PREFIX = Pattern.compile("(?i)(\\.|%2e){2}|\\\\|%25");

    private final Launch launch;
    private final boolean isLocal;

    Access(Launch launch) {
        this.launch = launch;
        this.isLocal = Listener.isLocal(launch.management());
    }

    /** The name of the key that the request came with. Empty if it has none. */
    static String keyName(RoutingContext context) {
        return context.get(KEY_NAME, "");
    }

    /** Notes whose key a request has. A page that has one was given it, so only the others can be strangers. */
    void identify(RoutingContext context) {
        HttpServerRequest request = context.request();
        Map<String, String> keys = new HashMap<>(launch.apiKeys());
        keys.put("management", launch.managementKey());
        keys.forEach((name, key) -> {
            if (has(request, key)) {
                context.put(KEY_NAME, name).<Receipt>get(Relay.RECEIPT).onKey(name);
            }
        });
        // The console needs a 401 to ask for the key.
        boolean needsKey = !launch.apiKeys().isEmpty() && !isOpen(context);
        if (keyName(context).isEmpty() && !needsKey && Pages.isStranger(request, launch.corsOrigins())) {
            throw Refusal.FORBIDDEN.because("A web page may call this server only with a key, or if cors_allowed_origin"
                    + " names its origin. So may the console, under a domain name without https.");
        }
        context.next();
    }

    /** The management key opens every route. */
    void checkKey(RoutingContext context) {
        if (launch.apiKeys().isEmpty() || isOpen(context) || !keyName(context).isEmpty()) {
            context.next();
        } else {
            refuseKey(context, "server's");
        }
    }

    void checkManager(RoutingContext context) {
        HttpServerRequest request = context.request();
        String origin = request.getHeader("origin");
        boolean isTrusting = launch.managementKey() != null || launch.allowsRemoteManagement();
        String host = Objects.toString(request.getHeader("host"), "");
        boolean isRebound = !"unix".equals(launch.management().scheme()) && !Pages.isOwnHost(host);
        // A page under a rebound name has the same origin too, but not the key.
        boolean isConsole = origin != null && origin.replaceFirst("^https?://", "").equals(host)
                && (!isRebound || launch.managementKey() != null);
        boolean mayRead = request.method() == HttpMethod.GET && launch.corsOrigins().contains("*");
        if (origin != null && !isConsole && !launch.corsOrigins().contains(origin) && !mayRead) {
            throw Refusal.FORBIDDEN.because("A web page may use this route only if cors_allowed_origin names it."
                    + " The console, under a name other than localhost, needs a management_key.");
        } else if (launch.managementKey() != null && !has(request, launch.managementKey())) {
            refuseKey(context, "management");
        } else if (!isTrusting && (isLocal ? isRebound : request.method() != HttpMethod.GET)) {
            throw Refusal.FORBIDDEN.because((isLocal ? "Under a name other than localhost" : "Off loopback")
                    + " this route needs a management_key, or allow_remote_management=true.");
        } else {
            context.next();
        }
    }

    /** For a model's URL, or an adapter's folder. */
    void checkSource(String source) {
        if (launch.allowedSources() != null && launch.allowedSources().stream().noneMatch(e -> isIn(source, e))) {
            throw Refusal.FORBIDDEN.because(
                    "That place is not among allowed_model_sources. A path must be absolute.");
        }
    }

    private static boolean isOpen(RoutingContext context) {
        String path = context.normalizedPath();
        return path.matches("/ping/?")
                || (context.request().method() != HttpMethod.POST && WITHOUT_KEY.matcher(path).matches());
    }

    private static boolean isIn(String source, String place) {
        if (!place.startsWith("/")) {
            return (source + "/").startsWith(place + "/") && !LEAVES_PREFIX.matcher(source).find();
        }
        try {
            File file = source.startsWith("file:") ? new File(URI.create(source)) : new File(source);
            return file.isAbsolute() && real(file).startsWith(real(new File(place)));
        } catch (IOException | IllegalArgumentException e) {
            return false;
        }
    }

    private static Path real(File file) throws IOException {
        return file.getCanonicalFile().toPath();
    }

    private static boolean has(HttpServerRequest request, String key) {
        String bearer = Objects.toString(request.getHeader("authorization"), "").replaceFirst("(?i)^bearer +", "");
        return key != null && Stream.of(bearer, Objects.toString(request.getHeader("x-api-key"), ""))
                .anyMatch(given -> MessageDigest.isEqual(given.getBytes(ISO_8859_1), key.getBytes(UTF_8)));
    }

    private static void refuseKey(RoutingContext context, String kind) {
        context.response().putHeader("www-authenticate", "Bearer");
        String advice = "Send it as `Authorization: Bearer KEY`, or as `x-api-key`.";
        Refusal.NO_KEY.send(context, "The " + kind + " key is missing or wrong. " + advice);
    }
}
