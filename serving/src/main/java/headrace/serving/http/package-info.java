/** The HTTP layer under every route: listening, client limits, access control, request bodies and errors. */
package headrace.serving.http;
