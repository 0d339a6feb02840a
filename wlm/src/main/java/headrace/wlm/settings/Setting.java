package headrace.wlm.settings;

/** One value as the user wrote it. {@code source} says where, for messages. */
public record Setting(String key, String value, String source) {}
