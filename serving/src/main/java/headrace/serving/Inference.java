package headrace.serving;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Handler;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/** Hands a request's bytes to the model that it names. */
final class Inference {
    private static final String CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes";
    private static final String ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier";
    private static final List<String> PLACEHOLDERS = List.of("", "tgi", "dummy"); // What TGI's clients send as `model`.
    private static final Pattern PAGING = Pattern.compile("(?i)x-starting-token|x-synchronous\\s*=\\s*false");
    private static final Pattern SESSION = Pattern.compile("\"requestType\"\\s*:\\s*\"NEW_SESSION\"");
    private static final int MAX_SESSION_REQUEST_BYTES = 64;

    private final Launch launch;
    private final Registry registry;
    private long lastRequestId;

    Inference(Launch launch, Registry registry) {
        this.launch = launch;
        this.registry = registry;
    }

    Handler<RoutingContext> at(String route) {
        return context -> {
            context.queryParams(); // Refuses a malformed query.
            Bodies.read(context, launch.maxBodyBytes(), body -> route(context, route, body));
        };
    }

    private void route(RoutingContext context, String route, byte[] body) {
        // Where there are adapters, a `model` that names no model must name one of them.
        boolean hasAdapters = registry.listed().anyMatch(each -> each.adapters().isPresent());
        boolean isOpenAi = route.startsWith("/v1/");
        // A handler's body can be large, so it is read only if there is something to choose.
        boolean hasChoice = hasAdapters || registry.names().size() != 1
                || registry.listed().anyMatch(each -> each.workers().count() > 1);
        BodyKeys keys = BodyKeys.of(isOpenAi || hasChoice ? body : new byte[0]);
        Optional<String> adapter = keys.model()
                .filter(each -> hasAdapters)
                .filter(each -> !PLACEHOLDERS.contains(each) && registry.find(each).isEmpty());
        Optional<String> name = parameter(context, "model", "model_name")
                .or(() -> adapter.flatMap(this::ownerOf))
                .or(() -> nameInBody(isOpenAi, keys.model(), body));
        String version = parameter(context, "version", "model_version").map("/"::concat).orElse("");
        Optional<String> path = name.map(each -> each + version);
        Optional<Model> model = path.flatMap(registry::pick);
        Optional<String> unsupported = unsupported(context.request(), body);
        model.flatMap(Model::plan).ifPresent(plan -> context.put(Refusal.SPEAKS_TGI, plan.speaksTgi()));
        if (unsupported.isPresent()) {
            Refusal.BAD_REQUEST.send(context, body, unsupported.get());
        } else if (name.isEmpty()) {
            String advice = "Parameter model_name is required, or `model` in the body. ";
            Refusal.BAD_REQUEST.send(context, body, advice + Refusal.knownModels(registry.names()));
        } else if (model.isEmpty()) {
            Refusal.NO_MODEL.send(context, body, Refusal.noSuchModel(path.get(), registry.names()));
        } else if (isOpenAi && adapter.filter(each -> isStranger(each, model.get())).isPresent()) {
            List<String> known = Stream.concat(registry.names().stream(), model.get().adapterNames().stream()).toList();
            Refusal.NO_MODEL.send(context, body, Refusal.noSuchModel(adapter.get(), known));
        } else {
            Optional<String> own = adapter.filter(model.get().adapterNames()::contains);
            long priority = isOpenAi ? keys.priority() : 0; // Elsewhere a key of that name may be a handler's own.
            Optional<Integer> cacheKey = keys.cacheKey().map(key -> Objects.hash(key, Access.keyName(context)));
            new Relay(context, model.get(), submit(context, route, body, own), priority, cacheKey).start();
        }
    }

    private Optional<String> ownerOf(String adapter) {
        return registry.listed().filter(each -> each.adapterNames().contains(adapter)).findFirst().map(Model::name);
    }

    private static boolean isStranger(String name, Model model) {
        return model.adapters().isPresent()
                && !model.adapterNames().contains(name)
                && !name.equals(model.plan().orElseThrow().info().get("model_id"));
    }

    private Optional<String> nameInBody(boolean isOpenAi, Optional<String> inBody, byte[] body) {
        // With one model, a body's `model` is whatever the client was written for, and is not looked at.
        if (registry.names().size() == 1) {
            return registry.defaultName();
        }
        // DJL never routes by it, so its clients may send anything there.
        return inBody.filter(each -> isOpenAi || !registry.find(each).isEmpty())
                .or(() -> BodyKeys.formsModelName(body))
                .or(registry::defaultName)
                .or(() -> inBody);
    }

    private Submit submit(RoutingContext context, String route, byte[] body, Optional<String> adapter) {
        Map<String, String> headers = new LinkedHashMap<>();
        context.request().headers().forEach((name, value) -> headers.merge(name, value, (a, b) -> a + ", " + b));
        headers.put("requestId", context.response().headers().get(launch.requestIdHeader()));
        adapter.filter(ignored -> !context.request().headers().contains(ADAPTER_HEADER))
                .ifPresent(name -> headers.put(ADAPTER_HEADER, name));
        String query = Objects.toString(context.request().query(), "");
        long seed = ThreadLocalRandom.current().nextLong();
        String answerId = UUID.randomUUID().toString().replace("-", "");
        long now = System.currentTimeMillis();
        String keyName = Access.keyName(context);
        return new Submit(++lastRequestId, route, query, headers, body, seed, answerId, now, new byte[0], keyName);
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
