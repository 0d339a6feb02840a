package headrace.wlm;

/** This package's processes and clock. {@code python} runs the step that prepares a model. */
public record Host(Launcher launcher, Clock clock, String python) {}
