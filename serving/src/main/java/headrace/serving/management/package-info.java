/** Describes, loads, scales and unloads models and LoRA adapters, over HTTP or for {@code headrace.Server}. */
package headrace.serving.management;
