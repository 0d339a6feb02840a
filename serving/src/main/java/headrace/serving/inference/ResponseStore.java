package headrace.serving.inference;

import java.util.Iterator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Keeps the histories of recent responses, for {@code previous_response_id}. Workers write and read the bytes. */
final class ResponseStore {
    private static final int ENTRY_BYTES = 256; // About what an entry takes beside its history.

    private final long maxBytes;
    private final Map<List<String>, byte[]> histories = new LinkedHashMap<>(16, 0.75f, true); // Least recent first.
    private long numBytes;

    ResponseStore(long maxBytes) {
        this.maxBytes = maxBytes;
    }

    /** Empty if the response is unknown, or was made with another API key. */
    byte[] find(String keyName, String responseId) {
        return histories.getOrDefault(List.of(keyName, responseId), new byte[0]);
    }

    void keep(String keyName, String responseId, byte[] history) {
        if (history.length <= maxBytes / 4 && histories.putIfAbsent(List.of(keyName, responseId), history) == null) {
            numBytes += ENTRY_BYTES + history.length;
        }
        for (Iterator<byte[]> oldest = histories.values().iterator(); numBytes > maxBytes; oldest.remove()) {
            numBytes -= ENTRY_BYTES + oldest.next().length;
        }
    }
}
