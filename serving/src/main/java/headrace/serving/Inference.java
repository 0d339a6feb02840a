package headrace.serving;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Handler;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;
import java.util.regex.Pattern;

/** Hands a request's bytes to the model that it names. */
final class Inference {
    private static final String CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes";
    private static final Pattern PAGING = Pattern.compile("(?i)x-starting-token|x-synchronous\\s*=\\s*false");
    private static final Pattern SESSION = Pattern.compile("\"requestType\"\\s*:\\s*\"NEW_SESSION\"");
    private static final int MAX_SESSION_REQUEST_BYTES = 64;

    private final Launch launch;
    private final Registry registry;
    private final Metrics metrics;
    private long lastRequestId;

    Inference(Launch launch, Registry registry, Metrics metrics) {
        this.launch = launch;
        this.registry = registry;
        this.metrics = metrics;
    }

    Handler<RoutingContext> at(String route) {
        return context -> {
            context.queryParams(); // Refuses a malformed query.
            Bodies.read(context, launch.maxBodyBytes(), body -> route(context, route, body));
        };
    }

    private void route(RoutingContext context, String route, byte[] body) {
        Optional<String> name = name(context, route, body);
        String version = parameter(context, "version", "model_version").map("/"::concat).orElse("");
        Optional<String> path = name.map(each -> each + version);
        Optional<Model> model = path.flatMap(registry::pick);
        Optional<String> unsupported = unsupported(context.request(), body);
        if (unsupported.isPresent()) {
            Refusal.BAD_REQUEST.send(context, body, unsupported.get());
        } else if (name.isEmpty()) {
            String advice = "Parameter model_name is required, or `model` in the body. ";
            Refusal.BAD_REQUEST.send(context, body, advice + Refusal.knownModels(registry.names()));
        } else if (model.isEmpty()) {
            Refusal.NO_MODEL.send(context, body, Refusal.noSuchModel(path.get(), registry.names()));
        } else {
            new Relay(context, model.get(), submit(context, route, body), metrics).start();
        }
    }

    private Optional<String> name(RoutingContext context, String route, byte[] body) {
        Optional<String> named = parameter(context, "model", "model_name");
        // With one model, a body's `model` is whatever the client was written for, and is not looked at.
        if (named.isPresent() || registry.names().size() == 1) {
            return named.or(registry::defaultName);
        }
        Optional<String> inBody = BodyKeys.of(body).model();
        // DJL never routes by it, so its clients may send anything there.
        return inBody.filter(each -> route.startsWith("/v1/") || !registry.find(each).isEmpty())
                .or(() -> BodyKeys.formsModelName(body))
                .or(registry::defaultName)
                .or(() -> inBody);
    }

    private Submit submit(RoutingContext context, String route, byte[] body) {
        Map<String, String> headers = new LinkedHashMap<>();
        context.request().headers().forEach((name, value) -> headers.merge(name, value, (a, b) -> a + ", " + b));
        headers.put("requestId", context.response().headers().get(launch.requestIdHeader()));
        String query = Objects.toString(context.request().query(), "");
        long seed = ThreadLocalRandom.current().nextLong();
        String answerId = UUID.randomUUID().toString().replace("-", "");
        return new Submit(++lastRequestId, route, query, headers, body, seed, answerId, Instant.now().getEpochSecond());
    }

    /** From the path, else the query, else a header. */
    private static Optional<String> parameter(RoutingContext context, String inPath, String name) {
        return Optional.ofNullable(context.pathParam(inPath))
                .or(() -> Optional.ofNullable(context.queryParams().get(name)))
                .or(() -> Optional.ofNullable(context.request().getHeader(name)))
                .filter(value -> !value.isEmpty());
    }

    /** An ordinary answer to these would be mistaken for the one that was asked for. */
    private static Optional<String> unsupported(HttpServerRequest request, byte[] body) {
        if (request.headers().contains("x-synchronous", "false", true)
                || request.headers().contains("x-starting-token")
                || request.headers().getAll(CUSTOM_ATTRIBUTES).stream().anyMatch(PAGING.asPredicate())) {
            return Optional.of("Paginated results are not supported. Ask for a stream instead.");
        }
        if (request.headers().contains("x-amzn-sagemaker-session-id")
                || (body.length <= MAX_SESSION_REQUEST_BYTES && SESSION.matcher(new String(body, ISO_8859_1)).find())) {
            return Optional.of("Sticky sessions are not supported.");
        }
        return Optional.empty();
    }
}
