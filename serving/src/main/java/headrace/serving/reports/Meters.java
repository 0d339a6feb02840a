package headrace.serving.reports;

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

/** One model name's metrics, under one server's names. */
abstract class Meters {
    private final MeterRegistry meters;
    private final Registry registry;
    private final String model;
    private final Tags tags;
    private final Map<Meter.Id, Meter> registered = new HashMap<>();
    private final Map<List<Object>, AtomicReference<Double>> values = new HashMap<>();

    Meters(MeterRegistry meters, Registry registry, String label, String model) {
        this.meters = meters;
        this.registry = registry;
        this.model = model;
        this.tags = Tags.of(label, model);
    }

    /** {@code seconds} have passed since the request's last tokens or, if these are its first, since it came. */
    void onTokens(int count, boolean areFirst, double seconds) {}

    abstract void onEnd(Receipt receipt);

    final void remove() {
        registered.values().forEach(meters::remove);
    }

    /** Its name gains {@code _total}. */
    final Counter counter(String name, String meaning, String... labels) {
        return kept(Counter.builder(name).description(meaning).tags(tags.and(labels)).register(meters));
    }

    final void total(String name, String meaning, ToDoubleFunction<Totals> figure) {
        kept(FunctionCounter.builder(name, registry, each -> figure.applyAsDouble(each.totals(model)))
                .description(meaning)
                .tags(tags)
                .register(meters));
    }

    final DistributionSummary histogram(String name, String meaning, double[] bounds, String... labels) {
        return kept(DistributionSummary.builder(name)
                .description(meaning)
                .tags(tags.and(labels))
                .serviceLevelObjectives(bounds)
                .register(meters));
    }

    /** The sum over the versions, with those that are on their way in or out. */
    final void gauge(String name, String meaning, ToLongFunction<Model> figure) {
        register(name, meaning, () ->
                registry.running().filter(each -> each.name().equals(model)).mapToLong(figure).sum());
    }

    /** A gauge that the caller sets. */
    final AtomicReference<Double> value(String name, String meaning, String... labels) {
        return values.computeIfAbsent(List.of(name, List.of(labels)), ignored -> {
            AtomicReference<Double> value = new AtomicReference<>(0.0);
            register(name, meaning, value::get, labels);
            return value;
        });
    }

    static ToLongFunction<Model> ofWorkers(ToLongFunction<Worker> figure) {
        return model -> model.workers().mapToLong(figure).sum();
    }

    private void register(String name, String meaning, Supplier<Number> figure, String... labels) {
        kept(Gauge.builder(name, figure).description(meaning).tags(tags.and(labels)).register(meters));
    }

    private <T extends Meter> T kept(T meter) {
        registered.put(meter.getId(), meter);
        return meter;
    }
}
