package headrace.wlm;

import headrace.wlm.frames.PoolPlan;
import io.vertx.core.Future;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Knows which models requests can reach, by name and version. */
public final class Registry {
    /** The versions under one name. */
    private static final class Family {
        private final List<Model> versions = new ArrayList<>();
        private Totals totals;
        private int turn;
    }

    private static final Logger LOG = LoggerFactory.getLogger(Registry.class);

    private final Host host;
    private final Runnable onFailedModel;
    private final Map<String, Family> families = new LinkedHashMap<>();
    private final Set<Model> unlisted = new HashSet<>(); // Replacements that are loading, and draining models.
    private final Set<String> startupNames = new HashSet<>();
    private final Set<String> storedUrls = new HashSet<>();
    private boolean hasStarted;

    public Registry(Host host, Runnable onFailedModel) {
        this.host = host;
        this.onFailedModel = onFailedModel;
    }

    /**
     * Lists all the models at once, but loads them in turn, so that each sees the memory that is left. It fails if a
     * {@code named} one does, or if all do. A {@code stored} one that fails stays listed, so that no other takes its
     * requests.
     */
    public Future<Void> loadAtStartup(List<ModelSource> named, List<ModelSource> stored) {
        List<Model> models = Stream.concat(named.stream(), stored.stream()).map(this::list).toList();
        models.forEach(model -> startupNames.add(model.name()));
        stored.forEach(source -> storedUrls.add(source.url()));
        Future<Void> loaded = Future.succeededFuture();
        for (Model model : models) {
            loaded = loaded.compose(ignored -> start(model).recover(error -> {
                boolean isListed = listed().anyMatch(model::equals); // It may have been unloaded meanwhile.
                if (isListed && hasFailed()) {
                    return Future.failedFuture(error);
                }
                LOG.error("{} is not served: {}", model.source().label(), error.getMessage());
                return Future.succeededFuture();
            }));
        }
        return loaded.onSuccess(ignored -> hasStarted = true);
    }

    /** True if a model has failed for good, unless it is the store's and another has not. */
    public boolean hasFailed() {
        List<Model> failed = listed().filter(model -> model.state() == Model.State.FAILED).toList();
        return failed.stream().anyMatch(model -> !storedUrls.contains(model.source().url()))
                || (!failed.isEmpty() && failed.size() == listed().count());
    }

    public boolean hasStarted() {
        return hasStarted;
    }

    /** Requests queue while the model loads. A model that fails to load is unlisted again. */
    public Future<Void> load(ModelSource source) {
        Model model = list(source);
        return start(model).onFailure(ignored -> unload(model));
    }

    /** For the store. Any model of that name and version serves until this one can, and stays if this one cannot. */
    public Future<Void> replace(ModelSource source) {
        Totals totals = families.containsKey(source.name()) ? totals(source.name()) : new Totals();
        Model model = new Model(source, host, totals);
        unlisted.add(model);
        storedUrls.add(source.url());
        return start(model).onFailure(ignored -> unload(model)).onSuccess(ignored -> {
            Optional<Model> old = exactly(source);
            unlisted.remove(model);
            family(source.name(), totals).versions.add(model);
            old.ifPresent(this::unload);
        });
    }

    /** Stops routing to the model. Completes when its remaining requests are answered and its workers are gone. */
    public Future<Void> unload(Model model) {
        families.values().forEach(family -> family.versions.remove(model));
        families.values().removeIf(family -> family.versions.isEmpty());
        unlisted.add(model);
        return model.drain().onComplete(ignored -> unlisted.remove(model));
    }

    public Future<?> stop() {
        return Future.all(running().toList().stream().map(Model::stop).toList());
    }

    public Optional<Model> exactly(ModelSource source) {
        return listed().filter(model -> model.name().equals(source.name()))
                .filter(model -> Objects.equals(model.source().version(), source.version()))
                .findFirst();
    }

    /** {@code path} is a name, which may have slashes, or a name and a version. */
    public List<Model> find(String path) {
        Optional<Family> family = lookUp(path);
        int slash = path.lastIndexOf('/');
        if (family.isPresent() || slash < 0) {
            return family.map(found -> List.copyOf(found.versions)).orElse(List.of());
        }
        return lookUp(path.substring(0, slash)).stream()
                .flatMap(found -> found.versions.stream())
                .filter(model -> path.substring(slash + 1).equals(model.source().version()))
                .toList();
    }

    /** Versions take turns, skipping those that cannot answer unless none can. */
    public Optional<Model> pick(String path) {
        List<Model> found = find(path);
        if (found.size() < 2) {
            return found.stream().findFirst();
        }
        List<Model> able = found.stream().filter(Model::canAnswer).toList();
        List<Model> candidates = able.isEmpty() ? found : able;
        return Optional.of(candidates.get(Math.floorMod(families.get(found.get(0).name()).turn++, candidates.size())));
    }

    /** The name that a request means if it gives none: the only one, or the only one that was there at the start. */
    public Optional<String> defaultName() {
        List<String> names = names().stream().filter(name -> families.size() == 1 || isFromStartup(name)).toList();
        return names.size() == 1 ? Optional.of(names.get(0)) : Optional.empty();
    }

    /** As {@link #defaultName}, but if that model's task has no such route, the only model whose task has. */
    public Optional<String> defaultName(String route) {
        List<String> serving = listed().filter(model -> routesOf(model).contains(route))
                .map(Model::name).distinct().toList();
        boolean isForEveryTask = "/".equals(route);
        return defaultName()
                .filter(name -> isForEveryTask || serving.size() != 1 || routesOf(find(name).get(0)).isEmpty())
                .or(() -> serving.stream().filter(ignored -> serving.size() == 1).findFirst());
    }

    public boolean isFromStartup(String name) {
        return startupNames.contains(name);
    }

    public Set<String> names() {
        return families.keySet();
    }

    public Stream<Model> listed() {
        return families.values().stream().flatMap(family -> family.versions.stream());
    }

    /** The listed models, and those that are loading as replacements or draining. */
    public Stream<Model> running() {
        return Stream.concat(listed(), unlisted.stream());
    }

    public Totals totals(String name) {
        return families.get(name).totals;
    }

    private static List<String> routesOf(Model model) {
        return model.plan().map(PoolPlan::routes).orElse(List.of());
    }

    private Model list(ModelSource source) {
        if (exactly(source).isPresent()) {
            throw new LoadException("Two models have the name " + source.label());
        }
        Family family = family(source.name(), new Totals());
        family.versions.add(new Model(source, host, family.totals));
        return family.versions.get(family.versions.size() - 1);
    }

    private Family family(String name, Totals totalsIfNew) {
        Family family = families.computeIfAbsent(name, ignored -> new Family());
        family.totals = Objects.requireNonNullElse(family.totals, totalsIfNew);
        return family;
    }

    private Future<Void> start(Model model) {
        model.failed().onSuccess(ignored -> {
            if (hasFailed()) {
                onFailedModel.run();
            }
        });
        return model.start((int) Math.max(1, listed().count()));
    }

    /** DJL turns what is not a letter or a digit into an underscore, so its clients spell names that way. */
    private Optional<Family> lookUp(String name) {
        if (name.length() > ModelSource.MAX_NAME_LENGTH) {
            return Optional.empty();
        }
        return Optional.ofNullable(families.get(name)).or(() -> listed()
                .filter(model -> model.servedName().equals(name) || isDjlSpelling(model.name(), name)
                        || model.plan().filter(plan -> plan.aliases().contains(name)).isPresent())
                .findFirst()
                .map(model -> families.get(model.name())));
    }

    private static boolean isDjlSpelling(String one, String other) {
        return one.replaceAll("\\W", "_").equals(other) || other.replaceAll("\\W", "_").equals(one);
    }
}
