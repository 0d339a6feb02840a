package headrace.wlm.frames;

import java.util.Collections;
import java.util.List;

/** Where one copy of a model runs: the "cpu", or some of the "gpu"s. */
public record Device(String kind, List<Integer> ids) {
    public int firstId() {
        return ids.isEmpty() ? -1 : ids.get(0);
    }

    public boolean sharesMemoryWith(Device other) {
        return equals(other) || !Collections.disjoint(ids, other.ids);
    }

    public boolean isNamed(String name) {
        return List.of(kind, "" + firstId(), kind + firstId()).contains(name);
    }
}
