package headrace.serving.telemetry;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Totals;
import headrace.wlm.Worker;
import io.micrometer.core.instrument.Counter;
import io.micrometer.core.instrument.DistributionSummary;
import io.micrometer.core.instrument.FunctionCounter;
import io.micrometer.core.instrument.Gauge;
import io.micrometer.core.instrument.Meter;
import io.micrometer.core.instrument.MeterRegistry;
import io.micrometer.core.instrument.Tags;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import java.util.function.Supplier;
import java.util.function.ToDoubleFunction;
import java.util.function.ToLongFunction;

/** One model's metrics under one naming scheme: Headrace's, TGI's or DJL's. */
abstract class ModelMeters {
    private final MeterRegistry meters;
    private final Registry registry;
    private final String model;
    private final Tags tags;
    private final Map<Meter.Id, Meter> registered = new HashMap<>();
    private final Map<List<Object>, AtomicReference<Double>> values = new HashMap<>();

    ModelMeters(MeterRegistry meters, Registry registry, String label, String model) {
        this.meters = meters;
        this.registry = registry;
        this.model = model;
        this.tags = Tags.of(label, model);
    }

    /** {@code seconds} is the time since the request's previous tokens, or since its arrival for the first tokens. */
    void onTokens(int count, boolean areFirst, double seconds) {}

    abstract void onEnd(RequestStats stats);

    final void remove() {
        registered.values().forEach(meters::remove);
    }

    /** Prometheus adds {@code _total} to the counter's name. */
    final Counter counter(String name, String description, String... labels) {
        return tracked(Counter.builder(name).description(description).tags(tags.and(labels)).register(meters));
    }

    final void total(String name, String description, ToDoubleFunction<Totals> reading) {
        tracked(FunctionCounter.builder(name, registry, models -> reading.applyAsDouble(models.totals(model)))
                .description(description)
                .tags(tags)
                .register(meters));
    }

    final DistributionSummary histogram(String name, String description, double[] bounds, String... labels) {
        return tracked(DistributionSummary.builder(name)
                .description(description)
                .tags(tags.and(labels))
                .serviceLevelObjectives(bounds)
                .register(meters));
    }

    /** A gauge summed over the model's versions, including versions that are loading or unloading. */
    final void gauge(String name, String description, ToLongFunction<Model> reading) {
        register(name, description, () ->
                registry.running().filter(version -> version.name().equals(model)).mapToLong(reading).sum());
    }

    /** A gauge that the caller sets. */
    final AtomicReference<Double> value(String name, String description, String... labels) {
        return values.computeIfAbsent(List.of(name, List.of(labels)), ignored -> {
            AtomicReference<Double> value = new AtomicReference<>(0.0);
            register(name, description, value::get, labels);
            return value;
        });
    }

    static ToLongFunction<Model> ofWorkers(ToLongFunction<Worker> reading) {
        return model -> model.workers().mapToLong(reading).sum();
    }

    private void register(String name, String description, Supplier<Number> reading, String... labels) {
        tracked(Gauge.builder(name, reading).description(description).tags(tags.and(labels)).register(meters));
    }

    private <T extends Meter> T tracked(T meter) {
        registered.put(meter.getId(), meter);
        return meter;
    }
}
