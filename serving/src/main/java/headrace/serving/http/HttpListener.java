package headrace.serving.http;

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

/** Listens on one of the server's addresses: HTTP, HTTPS or a Unix socket. */
public final class HttpListener {
    private static final Logger LOG = LoggerFactory.getLogger(HttpListener.class);
    private static final int BACKLOG = 4096;
    private static final int MAX_HEAD_BYTES = 32 << 10; // A signed URL in a query is long.
    private static final List<File> SOCKET_FILES = new CopyOnWriteArrayList<>();

    private HttpListener() {}

    public static void removeSocketFiles() {
        SOCKET_FILES.forEach(File::delete);
    }

    /** Returns the URL, with the port that was bound. */
    public static Future<String> open(
            Vertx vertx, ServerConfig.Address address, ServerConfig.Tls tls, Router routes, ClientLimits clients) {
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
        String shown = isUnix ? host : host + ":" + address.port();
        return vertx.createHttpServer(options)
                .connectionHandler(clients::accept)
                .requestHandler(routes)
                // The error's message is not logged: it may quote a header that holds an API key.
                .exceptionHandler(error -> LOG.debug("A connection failed: {}", error.getClass().getName()))
                .listen(isUnix ? claim(host) : SocketAddress.inetSocketAddress(address.port(), address.host()))
                .onSuccess(server -> SOCKET_FILES.addAll(isUnix ? List.of(new File(host)) : List.of()))
                .map(server -> isUnix ? "unix:" + host : address.scheme() + "://" + host + ":" + server.actualPort())
                .recover(error -> Future.failedFuture(
                        new LoadException("Cannot listen on " + shown + ": " + error.getMessage())));
    }

    static boolean isLocal(ServerConfig.Address address) {
        try {
            return "unix".equals(address.scheme()) || InetAddress.getByName(address.host()).isLoopbackAddress();
        } catch (UnknownHostException e) {
            return false;
        }
    }

    /** Removes a stale socket file that a killed server left. A live server's socket stays, so binding fails. */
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

    private static KeyCertOptions keys(ServerConfig.Tls tls) {
        Buffer key = Buffer.buffer(tls.key());
        return "pem".equals(tls.kind())
                ? new PemKeyCertOptions().setKeyValue(key).setCertValue(Buffer.buffer(tls.certificate()))
                : new KeyStoreOptions().setType(tls.kind()).setValue(key).setPassword(tls.password());
    }
}
