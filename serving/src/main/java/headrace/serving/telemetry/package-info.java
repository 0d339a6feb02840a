/** Reports what the server does as logs, Prometheus metrics and OpenTelemetry traces. */
package headrace.serving.telemetry;
