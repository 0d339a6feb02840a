package headrace.serving.telemetry;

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

/** Formats log lines as text or JSON. The workers write the same formats to the same stream: worker/logs.py. */
public final class LogLayout extends PatternLayout {
    private static final boolean IS_JSON = "true".equals(System.getenv("HEADRACE_LOG_JSON"));
    private static final Pattern WORD = Pattern.compile("[\\w./:-]+");

    public LogLayout() {
        setPattern(IS_JSON ? "%msg%n" : "%d{yyyy-MM-dd HH:mm:ss} %-5level %msg%n");
    }

    /** Formats a message that is printed at every log level. */
    public static String notice(String level, String text) {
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
            return text.stripTrailing() + fields.map(LogLayout::plain).collect(Collectors.joining()) + "\n";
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
