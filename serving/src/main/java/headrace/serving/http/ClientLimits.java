package headrace.serving.http;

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

/** Limits the connections, memory and time that clients can hold, by evicting the slowest client. */
public final class ClientLimits {
    /** Buffered for a slow reader. Past this, the client is dropped if its worker is shared; else the worker waits. */
    public static final int MAX_UNSENT_BYTES = 8 << 20;

    private static final String KEY = "client";
    private static final int SWEEP_MILLIS = 500;
    private static final int MIN_BYTES_PER_MILLI = 100; // The slowest transfer rate that never times out.

    private final Map<HttpConnection, Client> open = new LinkedHashMap<>(); // Ordered: a tie evicts the oldest.
    private final ServerConfig config;
    private final long maxBytes = Runtime.getRuntime().maxMemory() / 4; // The rest is for temporary copies.
    private long numBytes;

    public ClientLimits(Vertx vertx, ServerConfig config) {
        this.config = config;
        vertx.setPeriodic(SWEEP_MILLIS, ignored ->
                open.values().stream().filter(Client::hasTimedOut).toList().forEach(Client::drop));
    }

    public static Client clientOf(RoutingContext context) {
        return context.get(KEY);
    }

    void accept(HttpConnection connection) {
        Client client = new Client(connection);
        open.put(connection, client);
        client.channel().pipeline().addFirst(client);
        connection.closeHandler(ignored -> client.forget());
        if (open.size() > config.maxConnections()) {
            open.values().stream().filter(Client::isWaitedOn)
                    .min(Comparator.comparingLong(other -> other.sinceMillis)).ifPresent(Client::drop);
        }
    }

    void begin(RoutingContext context) {
        HttpConnection connection = context.request().connection();
        Client client = open.getOrDefault(connection, new Client(connection));
        context.put(KEY, client).addEndHandler(ignored -> {
            client.hold(-client.numReservedBytes, 0);
            client.setAwaitingResponse(false);
        });
        client.setAwaitingResponse(true);
        if (client.channel().channel().bytesBeforeWritable() > MAX_UNSENT_BYTES) { // It sends but never reads.
            client.drop();
        }
    }

    /** True if no request is being read, awaits its response, or has response bytes still unsent. */
    public boolean areIdle() {
        return open.values().stream().noneMatch(client ->
                client.isAwaitingResponse || client.onEviction != null || client.numUnsentBytes > 0);
    }

    private static long now() {
        return System.nanoTime() / 1_000_000;
    }

    /** One connection, which has one request at a time. */
    public final class Client extends ChannelInboundHandlerAdapter {
        private final HttpConnection connection;
        private long sinceMillis = now();
        private long numReservedBytes;
        private long numUnsentBytes;
        private boolean isAwaitingResponse;
        private Runnable onEviction;

        private Client(HttpConnection connection) {
            this.connection = connection;
        }

        /** Time spent waiting for the server does not count towards the client's timeout. */
        void setAwaitingResponse(boolean awaits) {
            isAwaitingResponse = awaits;
            sinceMillis = numUnsentBytes == 0 ? now() : sinceMillis;
        }

        int maxBodyBytes() {
            return (int) Math.min(Integer.MAX_VALUE, maxBytes / 2);
        }

        public long numUnsentBytes() {
            return numUnsentBytes;
        }

        /** Sets what sends the error if the client is evicted while its body is being read. Null at other times. */
        void setOnEviction(Runnable action) {
            onEviction = action;
        }

        /** Charges bytes to this client until its response ends. False if the memory budget has no room. */
        public boolean reserve(int length) {
            hold(length, 0);
            return makeRoom();
        }

        /** Bytes are counted here and not in BodyReader, because incomplete headers take memory too. */
        @Override
        public void channelRead(ChannelHandlerContext channel, Object message) {
            if (message instanceof ByteBuf bytes && !reserve(bytes.readableBytes())) {
                evict();
            }
            channel.fireChannelRead(message);
        }

        /** Charges bytes to this client until {@code sent} completes. */
        public Future<Void> send(int length, Future<Void> sent) {
            if (!makeRoom() && numUnsentBytes > 0) {
                drop();
            }
            sinceMillis = numUnsentBytes == 0 ? now() : sinceMillis;
            hold(0, length);
            return sent.onFailure(ignored -> drop()).onComplete(ignored -> {
                hold(0, -length);
                sinceMillis = now();
            });
        }

        /** Closes the connection at once. Vert.x's close() would wait for the client to read the pending bytes. */
        public void drop() {
            forget();
            channel().close();
        }

        private ChannelHandlerContext channel() {
            return ((ConnectionBase) connection).channelHandlerContext();
        }

        private void evict() {
            Runnable action = onEviction == null ? this::drop : onEviction;
            onEviction = null;
            action.run();
        }

        /** Evicts clients with a higher cost (bytes held x time) than this one. False if that frees too little. */
        private boolean makeRoom() {
            while (numBytes > maxBytes) {
                Optional<Client> worst = open.values().stream()
                        .filter(other -> other != this && other.isWaitedOn() && other.cost() > cost())
                        .max(Comparator.comparingLong(Client::cost));
                if (worst.isEmpty()) {
                    return false;
                }
                worst.get().evict();
            }
            return true;
        }

        private void hold(long reservedBytes, long unsentBytes) {
            numReservedBytes += reservedBytes;
            numUnsentBytes += unsentBytes;
            numBytes += open.containsKey(connection) ? reservedBytes + unsentBytes : 0;
        }

        private void forget() {
            numBytes -= open.remove(connection) == null ? 0 : size();
        }

        private long size() {
            return numReservedBytes + numUnsentBytes;
        }

        private long cost() {
            return size() * (1 + now() - sinceMillis);
        }

        /** True while the server waits for the client to send a request or to read a response. */
        private boolean isWaitedOn() {
            return !isAwaitingResponse || numUnsentBytes > 0;
        }

        private boolean hasTimedOut() {
            return isWaitedOn()
                    && now() - sinceMillis > 1000L * config.clientSeconds() + size() / MIN_BYTES_PER_MILLI;
        }
    }
}
