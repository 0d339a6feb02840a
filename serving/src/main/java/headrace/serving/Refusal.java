package headrace.serving;

import io.vertx.core.Future;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;

/** The errors that the frontend answers itself, each in DJL's shape or OpenAI's. */
enum Refusal {
    BAD_REQUEST(400, "BadRequestException", 400, "invalid_request_error", null),
    NO_MODEL(404, "ModelNotFoundException", 404, "invalid_request_error", "model_not_found"),
    NO_ROUTE(404, "ResourceNotFoundException", 404, "invalid_request_error", null),
    BAD_METHOD(405, "MethodNotAllowedException", 405, "invalid_request_error", null),
    TOO_LARGE(413, "BadRequestException", 413, "invalid_request_error", null),
    OVERLOADED(503, "WlmCapacityException", 429, "rate_limit_error", "overloaded"),
    UNAVAILABLE(503, "WlmException", 503, "server_error", null),
    INTERNAL(500, "EngineException", 500, "server_error", null);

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
        return "There is no model '%s'. The models are: %s.".formatted(quoted, String.join(", ", known));
    }

    /** For when the body is unknown, so that only the route can tell the dialect. */
    Future<Void> send(RoutingContext context, String message) {
        return send(context, new byte[0], message);
    }

    Future<Void> send(RoutingContext context, byte[] requestBody, String message) {
        boolean isOpenAi = context.request().path().startsWith("/v1/") || BodyKeys.of(requestBody).isOpenAi();
        JsonObject body = isOpenAi
                ? JsonObject.of("error", JsonObject.of(
                        "message", message, "type", openAiType, "param", null, "code", openAiCode))
                : JsonObject.of("code", djlStatus, "type", djlType, "message", message);
        HttpServerResponse response = context.response().setStatusCode(isOpenAi ? openAiStatus : djlStatus);
        if (this == OVERLOADED) {
            response.putHeader("retry-after", "1");
        }
        return context.json(body);
    }
}
