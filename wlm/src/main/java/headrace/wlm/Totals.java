package headrace.wlm;

import headrace.wlm.frames.FromWorker.Heartbeat;

/** Running totals for one model name, over all its versions and reloads. */
public final class Totals {
    public long numPreemptions;
    public long numDraftTokens;
    public long numAcceptedTokens;
    public long numRestarts;

    /** Adds the difference between two consecutive Heartbeats of one worker. */
    void add(Heartbeat before, Heartbeat after) {
        numPreemptions += after.numPreemptions() - before.numPreemptions();
        numDraftTokens += after.numDraftTokens() - before.numDraftTokens();
        numAcceptedTokens += after.numAcceptedTokens() - before.numAcceptedTokens();
    }
}
