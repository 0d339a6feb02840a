/** Starts the frontend and wires its packages together. */
package headrace.serving;
