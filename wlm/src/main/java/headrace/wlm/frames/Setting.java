package headrace.wlm.frames;

/** One value as the user wrote it. {@code source} says where, for messages. Only Python interprets it. */
public record Setting(String key, String value, String source) {}
