package headrace.serving;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.io.File;
import java.io.IOException;
import java.net.URI;
import java.nio.file.Path;
import java.security.MessageDigest;
import java.util.Objects;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/** Decides who may call what. Loading a model runs its code, so management has the stricter rules. */
final class Access {
    private static final Pattern WITHOUT_KEY = Pattern.compile("/(health|info|(server/)?metrics|v2/health/\\w+)?");
    /** Names that no outsider's DNS can point here. */
    private static final Pattern OWN_HOST = Pattern.compile("(?i)(([\\w.-]+\\.)?localhost|[\\d.]+|\\[.*])?(:\\d+)?");

    private static final Pattern LEAVES_PREFIX = Pattern.compile("(?i)(\\.|%2e){2}|\\\\|%25");

    private final Launch launch;
    private final boolean isLocal;

    Access(Launch launch) {
        this.launch = launch;
        this.isLocal = Listener.isLocal(launch.management());
    }

    /** The management key opens every route. */
    void checkKey(RoutingContext context) {
        HttpServerRequest request = context.request();
        boolean isOpen = request.method() != HttpMethod.POST && WITHOUT_KEY.matcher(context.normalizedPath()).matches();
        String key = launch.apiKey();
        if (key == null || isOpen || has(request, key) || has(request, launch.managementKey())) {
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
        boolean isRebound = !"unix".equals(launch.management().scheme()) && !OWN_HOST.matcher(host).matches();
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
