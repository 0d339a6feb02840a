package headrace.serving;

import headrace.wlm.LoadException;
import io.vertx.core.Future;
import io.vertx.core.Vertx;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerOptions;
import io.vertx.core.net.KeyCertOptions;
import io.vertx.core.net.KeyStoreOptions;
import io.vertx.core.net.PemKeyCertOptions;
import io.vertx.core.net.SocketAddress;
import io.vertx.ext.web.Router;
import java.io.File;
import java.io.IOException;
import java.net.InetAddress;
import java.net.UnixDomainSocketAddress;
import java.net.UnknownHostException;
import java.nio.channels.SocketChannel;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Opens one of the server's addresses. */
final class Listener {
    private static final Logger LOG = LoggerFactory.getLogger(Listener.class);
    private static final int BACKLOG = 4096;
    private static final int MAX_HEAD_BYTES = 32 << 10; // A signed URL in a query is long.
    private static final List<File> SOCKET_FILES = new CopyOnWriteArrayList<>();

    private Listener() {}

    static void removeSocketFiles() {
        SOCKET_FILES.forEach(File::delete);
    }

    /** Gives the URL, with the port that was taken. */
    static Future<String> open(Vertx vertx, Launch.Address address, Launch.Tls tls, Router routes, Clients clients) {
        HttpServerOptions options = new HttpServerOptions()
                .setHttp2ClearTextEnabled(false)
                .setAcceptBacklog(BACKLOG)
                .setHandle100ContinueAutomatically(true)
                .setMaxInitialLineLength(MAX_HEAD_BYTES)
                .setMaxHeaderSize(MAX_HEAD_BYTES);
        if ("https".equals(address.scheme())) {
            options.setSsl(true).setKeyCertOptions(keys(tls));
        }
        boolean isUnix = "unix".equals(address.scheme());
        String host = address.host().contains(":") && !isUnix ? "[" + address.host() + "]" : address.host();
        String place = isUnix ? host : host + ":" + address.port();
        return vertx.createHttpServer(options)
                .connectionHandler(clients::accept)
                .requestHandler(routes)
                // Not its message, which may quote a header, and so a key.
                .exceptionHandler(error -> LOG.debug("A connection failed: {}", error.getClass().getName()))
                .listen(isUnix ? claim(host) : SocketAddress.inetSocketAddress(address.port(), address.host()))
                .onSuccess(server -> SOCKET_FILES.addAll(isUnix ? List.of(new File(host)) : List.of()))
                .map(server -> isUnix ? "unix:" + host : address.scheme() + "://" + host + ":" + server.actualPort())
                .recover(error -> Future.failedFuture(
                        new LoadException("Cannot listen on " + place + ": " + error.getMessage())));
    }

    static boolean isLocal(Launch.Address address) {
        try {
            return "unix".equals(address.scheme()) || InetAddress.getByName(address.host()).isLoopbackAddress();
        } catch (UnknownHostException e) {
            return false;
        }
    }

    /** Removes the socket of a server that was killed. One that still answers makes the listening fail. */
    private static SocketAddress claim(String path) {
        File file = new File(path);
        try {
            SocketChannel.open(UnixDomainSocketAddress.of(path)).close();
        } catch (IOException e) {
            if (!file.isFile() && !file.isDirectory()) {
                file.delete();
            }
        }
        return SocketAddress.domainSocketAddress(path);
    }

    private static KeyCertOptions keys(Launch.Tls tls) {
        Buffer key = Buffer.buffer(tls.key());
        return "pem".equals(tls.kind())
                ? new PemKeyCertOptions().setKeyValue(key).setCertValue(Buffer.buffer(tls.certificate()))
                : new KeyStoreOptions().setType(tls.kind()).setValue(key).setPassword(tls.password());
    }
}
