package headrace.wlm;

/** This package's processes, clock and memory. {@code python} runs the step that prepares a model. */
public record Host(Launcher launcher, Clock clock, String python, MemoryBudget memory) {
    public Host(Launcher launcher, Clock clock, String python) {
        this(launcher, clock, python, new MemoryBudget(clock));
    }
}
