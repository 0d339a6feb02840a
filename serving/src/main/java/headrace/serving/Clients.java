package headrace.serving;

import io.netty.buffer.ByteBuf;
import io.netty.channel.ChannelHandlerContext;
import io.netty.channel.ChannelInboundHandlerAdapter;
import io.vertx.core.Future;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpConnection;
import io.vertx.core.net.impl.ConnectionBase;
import io.vertx.ext.web.RoutingContext;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;

/** Bounds what clients hold of the server: connections, memory and time. The slowest gives way. */
final class Clients {
    /** A slow reader's slack. Past it, a worker that serves others drops that reader, and any other waits. */
    static final int MAX_UNSENT_BYTES = 8 << 20;

    private static final String KEY = "client";
    private static final int SWEEP_MILLIS = 500;
    private static final int BYTES_A_MILLISECOND = 100; // The slowest rate that never runs out of time.

    private final Map<HttpConnection, Client> open = new LinkedHashMap<>(); // So that of equals the oldest goes.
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
        client.channel().pipeline().addFirst(client);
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
            client.hold(-client.numKeptBytes, 0);
            client.setAwaiting(false);
        });
        client.setAwaiting(true);
        if (client.channel().channel().bytesBeforeWritable() > MAX_UNSENT_BYTES) { // It asks on, and does not read.
            client.drop();
        }
    }

    /** True if nobody waits for an answer, or for the rest of one. */
    boolean areAnswered() {
        return open.values().stream().noneMatch(e -> e.isAwaiting || e.refusal != null || e.numUnsentBytes > 0);
    }

    private static long now() {
        return System.nanoTime() / 1_000_000;
    }

    /** One connection, which has one request at a time. */
    final class Client extends ChannelInboundHandlerAdapter {
        private final HttpConnection connection;
        private long since = now();
        private long numKeptBytes;
        private long numUnsentBytes;
        private boolean isAwaiting;
        private Runnable refusal;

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

        /** What answers it, if it has to give way while its body is being read. Null at other times. */
        void setRefusal(Runnable given) {
            refusal = given;
        }

        /** Counts bytes until its answer ends. False if there is no room for them. */
        boolean keep(int length) {
            hold(length, 0);
            return makeRoom();
        }

        /** Here and not at the body, because a request's head takes memory too, before it is complete. */
        @Override
        public void channelRead(ChannelHandlerContext channel, Object message) {
            if (message instanceof ByteBuf bytes && !keep(bytes.readableBytes())) {
                giveWay();
            }
            channel.fireChannelRead(message);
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
            channel().close();
        }

        private ChannelHandlerContext channel() {
            return ((ConnectionBase) connection).channelHandlerContext();
        }

        private void giveWay() {
            Runnable action = refusal == null ? this::drop : refusal;
            refusal = null;
            action.run();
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
                worst.get().giveWay();
            }
            return true;
        }

        private void hold(long keptBytes, long unsentBytes) {
            numKeptBytes += keptBytes;
            numUnsentBytes += unsentBytes;
            numBytes += open.containsKey(connection) ? keptBytes + unsentBytes : 0;
        }

        private void forget() {
            numBytes -= open.remove(connection) == null ? 0 : size();
        }

        private long size() {
            return numKeptBytes + numUnsentBytes;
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
