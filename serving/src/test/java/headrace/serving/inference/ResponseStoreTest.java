package headrace.serving.inference;

import static org.assertj.core.api.Assertions.assertThat;

import org.junit.jupiter.api.Test;

class ResponseStoreTest {
    private final ResponseStore store = new ResponseStore(4000);

    @Test
    void dropsTheResponseThatWasUsedLongestAgo() {
        for (String id : new String[] {"a", "b", "c"}) {
            store.keep("", id, new byte[1000]);
        }
        store.find("", "a");
        store.keep("", "d", new byte[1000]);
        assertThat(store.find("", "b")).isEmpty();
        assertThat(store.find("", "a")).hasSize(1000);
    }

    @Test
    void oneLargeResponseDoesNotPushOutTheOthers() {
        store.keep("", "small", new byte[10]);
        store.keep("", "large", new byte[3900]);
        assertThat(store.find("", "small")).hasSize(10);
    }

    @Test
    void hidesAResponseFromOtherKeys() {
        store.keep("ada", "a", new byte[10]);
        assertThat(store.find("bob", "a")).isEmpty();
    }
}
