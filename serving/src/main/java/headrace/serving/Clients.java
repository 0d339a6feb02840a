package headrace.serving;

import io.vertx.core.Future;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpConnection;
import io.vertx.core.net.impl.ConnectionBase;
import io.vertx.ext.web.RoutingContext;
import java.util.Comparator;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;

/** Bounds what clients hold of the server: connections, memory and time. The slowest gives way. */
final class Clients {
    private static final String KEY = "client";
    private static final int SWEEP_MILLIS = 500;
    private static final int BYTES_A_MILLISECOND = 100; // The slowest rate that never runs out of time.

    private final Map<HttpConnection, Client> open = new HashMap<>();
    private final Launch launch;
    private final long maxBytes = Runtime.getRuntime().maxMemory() / 4; // The rest is for passing copies.
    private long numBytes;

    Clients(Vertx vertx, Launch launch) {
        this.launch = launch;
        vertx.setPeriodic(SWEEP_MILLIS, ignored ->
                open.values().stream().filter(Client::isLate).toList().forEach(Client::drop));
    }

    static Client of(RoutingContext context) {
        return context.get(KEY);
    }

    void accept(HttpConnection connection) {
        Client client = new Client(connection);
        open.put(connection, client);
        connection.closeHandler(ignored -> client.forget());
        if (open.size() > launch.maxConnections()) {
            open.values().stream().filter(Client::hasTheTurn).min(Comparator.comparingLong(each -> each.since))
                    .ifPresent(Client::drop);
        }
    }

    void begin(RoutingContext context) {
        HttpConnection connection = context.request().connection();
        Client client = open.getOrDefault(connection, new Client(connection));
        context.put(KEY, client).addEndHandler(ignored -> {
            client.hold(-client.numBodyBytes, 0);
            client.setAwaiting(false);
        });
        client.setAwaiting(true);
    }

    /** True if nobody waits for an answer, or for the rest of one. */
    boolean areAnswered() {
        return open.values().stream().noneMatch(each -> each.isAwaiting || each.numUnsentBytes > 0);
    }

    private static long now() {
        return System.nanoTime() / 1_000_000;
    }

    /** One connection, which has one request at a time. */
    final class Client {
        private final HttpConnection connection;
        private long since = now();
        private long numBodyBytes;
        private long numUnsentBytes;
        private boolean isAwaiting;

        private Client(HttpConnection connection) {
            this.connection = connection;
        }

        /** While it awaits an answer, the time that passes is not its own. */
        void setAwaiting(boolean awaits) {
            isAwaiting = awaits;
            since = numUnsentBytes == 0 ? now() : since;
        }

        int maxBodyBytes() {
            return (int) Math.min(Integer.MAX_VALUE, maxBytes / 2);
        }

        long numUnsentBytes() {
            return numUnsentBytes;
        }

        /** Counts part of a body until its answer ends. False if there is no room. */
        boolean receive(int length) {
            hold(length, 0);
            return makeRoom();
        }

        /** Counts bytes until they are {@code sent}. */
        Future<Void> send(int length, Future<Void> sent) {
            if (!makeRoom() && numUnsentBytes > 0) {
                drop();
            }
            since = numUnsentBytes == 0 ? now() : since;
            hold(0, length);
            return sent.onFailure(ignored -> drop()).onComplete(ignored -> {
                hold(0, -length);
                since = now();
            });
        }

        /** Vert.x's own closing would wait until the client had read what is pending. */
        void drop() {
            forget();
            ((ConnectionBase) connection).channelHandlerContext().close();
        }

        /** Drops clients that have held more, for longer, than this one. */
        private boolean makeRoom() {
            while (numBytes > maxBytes) {
                Optional<Client> worst = open.values().stream()
                        .filter(each -> each != this && each.hasTheTurn() && each.burden() > burden())
                        .max(Comparator.comparingLong(Client::burden));
                if (worst.isEmpty()) {
                    return false;
                }
                worst.get().drop();
            }
            return true;
        }

        private void hold(long bodyBytes, long unsentBytes) {
            numBodyBytes += bodyBytes;
            numUnsentBytes += unsentBytes;
            numBytes += open.containsKey(connection) ? bodyBytes + unsentBytes : 0;
        }

        private void forget() {
            numBytes -= open.remove(connection) == null ? 0 : size();
        }

        private long size() {
            return numBodyBytes + numUnsentBytes;
        }

        private long burden() {
            return size() * (1 + now() - since);
        }

        /** To send a request, or to read an answer. */
        private boolean hasTheTurn() {
            return !isAwaiting || numUnsentBytes > 0;
        }

        private boolean isLate() {
            return hasTheTurn() && now() - since > 1000L * launch.clientSeconds() + size() / BYTES_A_MILLISECOND;
        }
    }
}
