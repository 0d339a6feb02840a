package headrace.serving.inference;

import headrace.serving.http.AccessControl;
import headrace.serving.http.ApiError;
import headrace.serving.http.BodyFields;
import headrace.serving.http.BodyReader;
import headrace.serving.http.ServerConfig;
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

/** Submits an inference request, with its body unchanged, to the model that the request names. */
public final class InferenceRoutes {
    private static final String CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes";
    private static final String ADAPTER_HEADER = "X-Amzn-SageMaker-Adapter-Identifier";
    private static final List<String> PLACEHOLDERS = List.of("", "tgi", "dummy"); // What TGI's clients send as `model`.
    private static final List<String> RETRIEVAL_ROUTES = List.of("/embed", "/rerank", "/score", "/v2/rerank");
    private static final Pattern PAGING = Pattern.compile("(?i)x-starting-token|x-synchronous\\s*=\\s*false");
    private static final String SESSION_HEADER = "x-amzn-sagemaker-session-id";
    private static final long MAX_STORED_BYTES = Math.min(64 << 20, Runtime.getRuntime().maxMemory() / 8);

    private final ServerConfig config;
    private final Registry registry;
    private final ResponseStore responses = new ResponseStore(MAX_STORED_BYTES);
    private long lastRequestId;

    public InferenceRoutes(ServerConfig config, Registry registry) {
        this.config = config;
        this.registry = registry;
    }

    public Handler<RoutingContext> at(String route) {
        return context -> {
            context.queryParams(); // Refuses a malformed query.
            BodyReader.read(context, config.maxBodyBytes(), body -> route(context, route, body));
        };
    }

    private void route(RoutingContext context, String route, byte[] body) {
        // With LoRA enabled, a `model` that names no model must name an adapter.
        boolean hasAdapters = registry.listed().anyMatch(model -> model.adapters().isPresent());
        boolean isOpenAi = route.startsWith("/v1/") || RETRIEVAL_ROUTES.contains(route);
        // A custom handler's body can be large, so it is parsed only to choose a model, adapter or worker.
        boolean hasChoice = hasAdapters || registry.names().size() != 1
                || registry.listed().anyMatch(model -> model.workers().count() > 1);
        BodyFields fields = BodyFields.of(isOpenAi || hasChoice ? body : new byte[0]);
        Optional<String> adapter = fields.model()
                .filter(ignored -> hasAdapters)
                .filter(name -> !PLACEHOLDERS.contains(name) && registry.find(name).isEmpty());
        Optional<String> name = parameter(context, "model", "model_name")
                .or(() -> adapter.flatMap(this::ownerOf))
                .or(() -> nameInBody(route, isOpenAi, fields.model(), body));
        String version = parameter(context, "version", "model_version").map("/"::concat).orElse("");
        Optional<String> path = name.map(base -> base + version);
        Optional<Model> model = path.flatMap(registry::pick);
        model.flatMap(Model::plan).ifPresent(plan -> context.put(ApiError.SPEAKS_TGI, plan.speaksTgi()));
        if (asksForPages(context.request())) {
            ApiError.BAD_REQUEST.send(context, body, "Paginated results are not supported. Ask for a stream instead.");
        } else if (name.isEmpty()) {
            String advice = "Parameter model_name is required, or `model` in the body. ";
            ApiError.BAD_REQUEST.send(context, body, advice + ApiError.knownModels(registry.names()));
        } else if (model.isEmpty()) {
            ApiError.NO_MODEL.send(context, body, ApiError.noSuchModel(path.get(), registry.names()));
        } else if (isOpenAi && adapter.filter(wanted -> isUnknownAdapter(wanted, model.get())).isPresent()) {
            List<String> known = Stream.concat(registry.names().stream(), model.get().adapterNames().stream()).toList();
            ApiError.NO_MODEL.send(context, body, ApiError.noSuchModel(adapter.get(), known));
        } else {
            Optional<String> lora = adapter.filter(model.get().adapterNames()::contains);
            long priority = isOpenAi ? fields.priority() : 0; // On other routes a handler may own this field.
            Optional<Integer> cacheKey = Optional.ofNullable(context.request().getHeader(SESSION_HEADER))
                    .map(String::hashCode).or(fields::cacheKey)
                    .map(key -> Objects.hash(key, AccessControl.keyName(context)));
            Submit submit = submit(context, route, body, lora, fields.previousResponseId());
            new ResponseRelay(context, model.get(), submit, priority, cacheKey, responses).start();
        }
    }

    private Optional<String> ownerOf(String adapter) {
        return registry.listed().filter(model -> model.adapterNames().contains(adapter)).findFirst().map(Model::name);
    }

    private static boolean isUnknownAdapter(String name, Model model) {
        return model.adapters().isPresent()
                && !model.adapterNames().contains(name)
                && !name.equals(model.plan().orElseThrow().info().get("model_id"));
    }

    private Optional<String> nameInBody(String route, boolean isOpenAi, Optional<String> inBody, byte[] body) {
        // With one model loaded, the body's `model` is ignored: clients often hard-code another name.
        if (registry.names().size() == 1) {
            return registry.defaultName();
        }
        // DJL never routes by the body's `model`, so its clients may send any value there.
        return inBody.or(() -> route.startsWith("/v1/audio/") ? BodyFields.inForm(body, "model") : Optional.empty())
                .filter(name -> (isOpenAi && !PLACEHOLDERS.contains(name)) || !registry.find(name).isEmpty())
                .or(() -> BodyFields.inForm(body, "model_name"))
                .or(() -> registry.defaultName(route))
                .or(() -> inBody);
    }

    private Submit submit(
            RoutingContext context, String route, byte[] body, Optional<String> adapter, String previousResponseId) {
        Map<String, String> headers = new LinkedHashMap<>();
        context.request().headers().forEach((name, value) -> headers.merge(name, value, (a, b) -> a + ", " + b));
        headers.put("requestId", context.response().headers().get(config.requestIdHeader()));
        adapter.filter(ignored -> !context.request().headers().contains(ADAPTER_HEADER))
                .ifPresent(name -> headers.put(ADAPTER_HEADER, name));
        String query = Objects.toString(context.request().query(), "");
        long seed = ThreadLocalRandom.current().nextLong();
        String answerId = UUID.randomUUID().toString().replace("-", "");
        long now = System.currentTimeMillis();
        String keyName = AccessControl.keyName(context);
        return new Submit(++lastRequestId, route, query, headers, body, seed, answerId, now, new byte[0], keyName,
                responses.find(keyName, previousResponseId));
    }

    /** Looks in the path, then the query, then the headers. */
    private static Optional<String> parameter(RoutingContext context, String inPath, String name) {
        return Optional.ofNullable(context.pathParam(inPath))
                .or(() -> Optional.ofNullable(context.queryParams().get(name)))
                .or(() -> Optional.ofNullable(context.request().getHeader(name)))
                .filter(value -> !value.isEmpty());
    }

    /** Such a client would misread an ordinary response. */
    private static boolean asksForPages(HttpServerRequest request) {
        return request.headers().contains("x-synchronous", "false", true)
                || request.headers().contains("x-starting-token")
                || request.headers().getAll(CUSTOM_ATTRIBUTES).stream().anyMatch(PAGING.asPredicate());
    }
}
