package headrace.serving.http;

import io.vertx.core.Future;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.stream.Stream;

/** The errors that the frontend itself returns, each in the error format of the caller's API dialect. */
public enum ApiError {
    BAD_REQUEST(400, "BadRequestException", 400, "invalid_request_error", null),
    NO_KEY(401, "UnauthorizedException", 401, "authentication_error", "invalid_api_key"),
    FORBIDDEN(403, "ForbiddenException", 403, "permission_error", null),
    NO_MODEL(404, "ModelNotFoundException", 404, "invalid_request_error", "model_not_found"),
    NO_ROUTE(404, "ResourceNotFoundException", 404, "invalid_request_error", null),
    BAD_METHOD(405, "MethodNotAllowedException", 405, "invalid_request_error", null),
    CONFLICT(409, "BadRequestException", 409, "invalid_request_error", null),
    TOO_LARGE(413, "BadRequestException", 413, "invalid_request_error", null),
    FAILED(424, "EngineException", 424, "invalid_request_error", null),
    OVERLOADED(503, "WlmCapacityException", 429, "rate_limit_error", "overloaded"),
    UNAVAILABLE(503, "WlmException", 503, "server_error", null),
    NO_MEMORY(507, "WlmOutOfMemoryException", 507, "server_error", null),
    INTERNAL(500, "EngineException", 500, "server_error", null);

    /** Carries an error out of code that has no response to write to. */
    public static final class Raised extends RuntimeException {
        public final ApiError error;

        private Raised(ApiError error, String message) {
            super(message, null, false, false);
            this.error = error;
        }
    }

    /** The RoutingContext key of the HTTP statuses that the user configured for errors in DJL's format. */
    static final String STATUSES = "statuses";

    /** The RoutingContext key that says whether the model answers {@code inputs} in TGI's format on every route. */
    public static final String SPEAKS_TGI = "speaksTgi";

    public static final List<String> TGI_ROUTES =
            List.of("/", "/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/embed", "/rerank");
    public static final List<String> OPENAI_LIKE_ROUTES = List.of("/infill", "/detokenize", "/score", "/v2/rerank");

    private static final int MAX_QUOTED_CHARACTERS = 200;

    private final int djlStatus;
    private final String djlType;
    private final int openAiStatus;
    private final String openAiType;
    private final String openAiCode;

    ApiError(int djlStatus, String djlType, int openAiStatus, String openAiType, String openAiCode) {
        this.djlStatus = djlStatus;
        this.djlType = djlType;
        this.openAiStatus = openAiStatus;
        this.openAiType = openAiType;
        this.openAiCode = openAiCode;
    }

    /** The error for an HTTP status that a worker or a handler chose. */
    public static ApiError of(int status) {
        return Stream.of(values()).filter(error -> error.openAiStatus == status).findFirst().orElse(FAILED);
    }

    public static String noSuchModel(String name, Collection<String> known) {
        String quoted = name.substring(0, Math.min(name.length(), MAX_QUOTED_CHARACTERS));
        return "There is no model '" + quoted + "'. " + knownModels(known);
    }

    public static String knownModels(Collection<String> names) {
        return names.isEmpty() ? "No model is loaded." : "The models are: " + String.join(", ", names) + ".";
    }

    public Raised because(String message) {
        return new Raised(this, message);
    }

    /** Sends the error when the request's body is unknown, so the route alone decides the dialect. */
    public Future<Void> send(RoutingContext context, String message) {
        return send(context, new byte[0], message);
    }

    public Future<Void> send(RoutingContext context, byte[] requestBody, String message) {
        String path = context.request().path();
        int status = openAiStatus;
        JsonObject body;
        if (path.startsWith("/v1/messages")) {
            body = JsonObject.of("type", "error", "error", JsonObject.of("type", anthropicType(), "message", message));
        } else if (path.startsWith("/v1/") || OPENAI_LIKE_ROUTES.contains(path)
                || BodyFields.of(requestBody).isOpenAi()) {
            body = JsonObject.of(
                    "error", JsonObject.of("message", message, "type", openAiType, "param", null, "code", openAiCode));
        } else if (TGI_ROUTES.contains(path) || "/info".equals(path) || context.get(SPEAKS_TGI, false)) {
            body = JsonObject.of("error", message, "error_type", tgiType());
        } else {
            status = context.get(STATUSES, Map.<ApiError, Integer>of()).getOrDefault(this, djlStatus);
            body = path.startsWith("/v2/")
                    ? JsonObject.of("error", message)
                    : JsonObject.of("code", status, "type", djlType, "message", message);
        }
        HttpServerResponse response = context.response().setStatusCode(status);
        if (this == OVERLOADED) {
            response.putHeader("retry-after", "1");
        }
        return context.json(body);
    }

    private String anthropicType() {
        return switch (this) {
            case NO_MODEL, NO_ROUTE -> "not_found_error";
            case TOO_LARGE -> "request_too_large";
            default -> openAiStatus < 500 ? openAiType : "api_error";
        };
    }

    private String tgiType() {
        return switch (this) {
            case BAD_REQUEST, TOO_LARGE -> "validation";
            case UNAVAILABLE -> "incomplete_generation";
            default -> name().toLowerCase(Locale.ROOT);
        };
    }
}
