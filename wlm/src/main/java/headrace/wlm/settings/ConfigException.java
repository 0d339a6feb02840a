package headrace.wlm.settings;

/** Stops a model from loading. The message is complete: it needs no stack trace. */
public final class ConfigException extends RuntimeException {
    public ConfigException(String message) {
        super(message);
    }

    ConfigException(Setting setting, String problem) {
        this("%s: %s=%s: %s".formatted(setting.source(), setting.key(), setting.value(), problem));
    }
}
