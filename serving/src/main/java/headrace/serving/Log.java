package headrace.serving;

import ch.qos.logback.classic.PatternLayout;
import ch.qos.logback.classic.spi.ILoggingEvent;
import io.vertx.core.json.JsonObject;
import java.time.Instant;
import java.time.temporal.ChronoUnit;

/** Lays out the log's lines. The workers write the same two formats to the same stream: logs.py. */
public final class Log extends PatternLayout {
    private static final boolean IS_JSON = "true".equals(System.getenv("HEADRACE_LOG_JSON"));

    public Log() {
        setPattern(IS_JSON ? "%msg%n" : "%d{yyyy-MM-dd HH:mm:ss} %-5level %msg%n");
    }

    /** For what is printed whatever the level is. */
    static String notice(String level, String text) {
        return IS_JSON ? json(level, text) : text;
    }

    @Override
    public String doLayout(ILoggingEvent event) {
        return notice(event.getLevel().toString(), super.doLayout(event));
    }

    private static String json(String level, String text) {
        String time = Instant.now().truncatedTo(ChronoUnit.MILLIS).toString();
        return JsonObject.of("timestamp", time, "level", level, "message", text.strip()).encode() + "\n";
    }
}
