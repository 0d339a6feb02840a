package headrace.wlm;

/** What this package needs of the world. {@code python} runs the step that prepares a model. */
public record Host(Launcher launcher, Clock clock, String python) {}
