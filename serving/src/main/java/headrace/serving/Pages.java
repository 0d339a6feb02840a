package headrace.serving;

import io.vertx.core.http.HttpServerRequest;
import java.util.List;
import java.util.Objects;
import java.util.regex.Pattern;

/** Tells whether a request comes from a web page that the server's user has not invited, by what browsers send. */
final class Pages {
    /** Names that no outsider's DNS can point here. */
    private static final Pattern OWN_HOST = Pattern.compile("(?i)(([\\w.-]+\\.)?localhost|[\\d.]+|\\[.*])?(:\\d+)?");

    private static final Pattern LOCAL_NAME = Pattern.compile("[\\w-]+(:\\d+)?");
    private static final Pattern WEB_ORIGIN = Pattern.compile("(?i)https?:.*|null"); // Not an extension's or an app's.
    private static final Pattern BROWSER = Pattern.compile("AppleWebKit/|Gecko/");

    private Pages() {}

    static boolean isOwnHost(String host) {
        return OWN_HOST.matcher(host).matches();
    }

    /** A page of another origin, or one under a name that may have been rebound to this machine. */
    static boolean isStranger(HttpServerRequest request, List<String> allowedOrigins) {
        String origin = request.getHeader("origin");
        String host = header(request, "host");
        String site = header(request, "sec-fetch-site");
        String page = origin == null ? header(request, "referer") : origin;
        // A rebound name has no certificate, and no page can set this header. A proxy may have changed the host.
        boolean isSecureOwn = "same-origin".equals(site) && page.startsWith("https://");
        if (allowedOrigins.contains("*") || isSecureOwn || "none".equals(site)) {
            return false;
        }
        boolean mayBeRebound = !isOwnHost(host) && !LOCAL_NAME.matcher(host).matches();
        if (origin != null) {
            boolean isSame = origin.replaceFirst("^https?://", "").equalsIgnoreCase(host);
            boolean isUninvited = WEB_ORIGIN.matcher(origin).matches() && !allowedOrigins.contains(origin);
            return isUninvited && (!isSame || mayBeRebound);
        }
        // Only a GET comes without its origin.
        boolean isBrowser = !site.isEmpty() || !page.isEmpty() || BROWSER.matcher(header(request, "user-agent")).find();
        boolean isReadByBrowser = isBrowser && List.of("GET", "HEAD").contains(request.method().name());
        boolean isInvited = allowedOrigins.contains("http://" + host);
        return site.endsWith("-site") || (mayBeRebound && isReadByBrowser && !isInvited);
    }

    private static String header(HttpServerRequest request, String name) {
        return Objects.toString(request.getHeader(name), "");
    }
}
