package headrace.serving;

import ch.qos.logback.classic.PatternLayout;
import ch.qos.logback.classic.spi.ILoggingEvent;
import io.vertx.core.json.Json;
import io.vertx.core.json.JsonObject;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.slf4j.event.KeyValuePair;

/** Lays out the log's lines. The workers write the same two formats to the same stream: logs.py. */
public final class Log extends PatternLayout {
    private static final boolean IS_JSON = "true".equals(System.getenv("HEADRACE_LOG_JSON"));
    private static final Pattern WORD = Pattern.compile("[\\w./:-]+");

    public Log() {
        setPattern(IS_JSON ? "%msg%n" : "%d{yyyy-MM-dd HH:mm:ss} %-5level %msg%n");
    }

    /** For what is printed whatever the level is. */
    static String notice(String level, String text) {
        return IS_JSON ? json(level, text).encode() + "\n" : text;
    }

    /** A field with no value is left out. */
    @Override
    public String doLayout(ILoggingEvent event) {
        String text = super.doLayout(event);
        if (event.getLoggerName().startsWith("io.opentelemetry") && event.getThrowableProxy() != null) {
            text = text.lines().findFirst().orElseThrow() + " " + event.getThrowableProxy().getMessage();
        }
        Stream<KeyValuePair> fields = Stream.ofNullable(event.getKeyValuePairs())
                .flatMap(List::stream)
                .filter(field -> field.value != null);
        if (!IS_JSON) {
            return text.stripTrailing() + fields.map(Log::plain).collect(Collectors.joining()) + "\n";
        }
        JsonObject line = json(event.getLevel().toString(), text);
        fields.forEach(field -> line.put(field.key, field.value));
        return line.encode() + "\n";
    }

    private static String plain(KeyValuePair field) {
        String value = field.value.toString();
        return " " + field.key + "=" + (WORD.matcher(value).matches() ? value : Json.encode(value));
    }

    private static JsonObject json(String level, String text) {
        String time = Instant.now().truncatedTo(ChronoUnit.MILLIS).toString();
        return JsonObject.of("timestamp", time, "level", level, "message", text.strip());
    }
}
