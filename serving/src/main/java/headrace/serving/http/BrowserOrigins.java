package headrace.serving.http;

import io.vertx.core.http.HttpServerRequest;
import java.util.List;
import java.util.Objects;
import java.util.regex.Pattern;

/** Detects requests from untrusted web pages (cross-origin or DNS rebinding) by the headers that browsers send. */
final class BrowserOrigins {
    /** Hosts that DNS rebinding cannot use: localhost and IP addresses. */
    private static final Pattern OWN_HOST = Pattern.compile("(?i)(([\\w.-]+\\.)?localhost|[\\d.]+|\\[.*])?(:\\d+)?");

    private static final Pattern LOCAL_NAME = Pattern.compile("[\\w-]+(:\\d+)?");
    private static final Pattern WEB_ORIGIN = Pattern.compile("(?i)https?:.*|null"); // Excludes extensions and apps.
    private static final Pattern BROWSER = Pattern.compile("AppleWebKit/|Gecko/");

    private BrowserOrigins() {}

    static boolean isOwnHost(String host) {
        return OWN_HOST.matcher(host).matches();
    }

    /** True for a page from an origin that is not allowed, or under a host name that DNS rebinding may point here. */
    static boolean isUntrusted(HttpServerRequest request, List<String> allowedOrigins) {
        String origin = request.getHeader("origin");
        String host = header(request, "host");
        String site = header(request, "sec-fetch-site");
        String page = origin == null ? header(request, "referer") : origin;
        // A rebound name has no certificate, and pages cannot forge Sec-Fetch-Site. A proxy may have changed Host.
        boolean isHttpsSameOrigin = "same-origin".equals(site) && page.startsWith("https://");
        if (allowedOrigins.contains("*") || isHttpsSameOrigin || "none".equals(site)) {
            return false;
        }
        boolean mayBeRebound = !isOwnHost(host) && !LOCAL_NAME.matcher(host).matches();
        if (origin != null) {
            boolean isSame = origin.replaceFirst("^https?://", "").equalsIgnoreCase(host);
            boolean isDisallowed = WEB_ORIGIN.matcher(origin).matches() && !allowedOrigins.contains(origin);
            return isDisallowed && (!isSame || mayBeRebound);
        }
        // Browsers omit the Origin header only on GET and HEAD.
        boolean isBrowser = !site.isEmpty() || !page.isEmpty() || BROWSER.matcher(header(request, "user-agent")).find();
        boolean isReadByBrowser = isBrowser && List.of("GET", "HEAD").contains(request.method().name());
        boolean isAllowed = allowedOrigins.contains("http://" + host);
        return site.endsWith("-site") || (mayBeRebound && isReadByBrowser && !isAllowed);
    }

    private static String header(HttpServerRequest request, String name) {
        return Objects.toString(request.getHeader(name), "");
    }
}
