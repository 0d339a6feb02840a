/** Submits inference requests to models and relays the workers' responses. */
package headrace.serving.inference;
