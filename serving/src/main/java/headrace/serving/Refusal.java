package headrace.serving;

import io.vertx.core.Future;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;
import java.util.Map;

/** The errors that the frontend answers itself, each in DJL's shape, OpenAI's or KServe's. */
enum Refusal {
    BAD_REQUEST(400, "BadRequestException", 400, "invalid_request_error", null),
    FORBIDDEN(403, "ForbiddenException", 403, "permission_error", null),
    NO_MODEL(404, "ModelNotFoundException", 404, "invalid_request_error", "model_not_found"),
    NO_ROUTE(404, "ResourceNotFoundException", 404, "invalid_request_error", null),
    BAD_METHOD(405, "MethodNotAllowedException", 405, "invalid_request_error", null),
    CONFLICT(409, "BadRequestException", 409, "invalid_request_error", null),
    TOO_LARGE(413, "BadRequestException", 413, "invalid_request_error", null),
    OVERLOADED(503, "WlmCapacityException", 429, "rate_limit_error", "overloaded"),
    UNAVAILABLE(503, "WlmException", 503, "server_error", null),
    NO_MEMORY(507, "WlmOutOfMemoryException", 507, "server_error", null),
    INTERNAL(500, "EngineException", 500, "server_error", null);

    /** The key under which a request's context has the statuses that the user chose for DJL's shape. */
    static final String STATUSES = "statuses";

    private static final int MAX_QUOTED_CHARACTERS = 200;

    private final int djlStatus;
    private final String djlType;
    private final int openAiStatus;
    private final String openAiType;
    private final String openAiCode;

    Refusal(int djlStatus, String djlType, int openAiStatus, String openAiType, String openAiCode) {
        this.djlStatus = djlStatus;
        this.djlType = djlType;
        this.openAiStatus = openAiStatus;
        this.openAiType = openAiType;
        this.openAiCode = openAiCode;
    }

    static String noSuchModel(String name, Collection<String> known) {
        String quoted = name.substring(0, Math.min(name.length(), MAX_QUOTED_CHARACTERS));
        return "There is no model '" + quoted + "'. " + knownModels(known);
    }

    static String knownModels(Collection<String> names) {
        return names.isEmpty() ? "No model is loaded." : "The models are: " + String.join(", ", names) + ".";
    }

    /** For when the body is unknown, so that only the route can tell the dialect. */
    Future<Void> send(RoutingContext context, String message) {
        return send(context, new byte[0], message);
    }

    Future<Void> send(RoutingContext context, byte[] requestBody, String message) {
        boolean isOpenAi = context.request().path().startsWith("/v1/") || BodyKeys.of(requestBody).isOpenAi();
        int status = context.get(STATUSES, Map.<Refusal, Integer>of()).getOrDefault(this, djlStatus);
        JsonObject body = JsonObject.of("code", status, "type", djlType, "message", message);
        if (isOpenAi) {
            body = JsonObject.of(
                    "error", JsonObject.of("message", message, "type", openAiType, "param", null, "code", openAiCode));
        } else if (context.request().path().startsWith("/v2/")) {
            body = JsonObject.of("error", message);
        }
        HttpServerResponse response = context.response().setStatusCode(isOpenAi ? openAiStatus : status);
        if (this == OVERLOADED) {
            response.putHeader("retry-after", "1");
        }
        return context.json(body);
    }
}
