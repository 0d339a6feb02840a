package headrace.wlm;

import headrace.wlm.frames.FromWorker.End;

/** Running totals for one model name, over all its versions and reloads. */
public final class Totals {
    public long numPromptTokens;
    public long numCachedTokens;
    public long numGeneratedTokens;
    public long numPreemptions;
    public long numRestarts;

    void add(End end) {
        numPromptTokens += end.numPromptTokens();
        numCachedTokens += end.numCachedTokens();
        numGeneratedTokens += end.numGeneratedTokens();
    }
}
