val consoleLibrary = configurations.create("consoleLibrary")

dependencies {
    consoleLibrary(libs.marked)
    implementation(project(":wlm"))
    implementation(libs.vertx.web)
    implementation(libs.micrometer)
    implementation(libs.logback)
    implementation(libs.jul.bridge)
    implementation(libs.opentelemetry.sdk)
    implementation(libs.opentelemetry.otlp)
    implementation(libs.py4j)
}

tasks.register<Jar>("frontendJar") {
    description = "The frontend with all its dependencies, as the Python package carries it."
    archiveFileName = "headrace.jar"
    manifest.attributes(
        "Main-Class" to "headrace.serving.Main",
        "Multi-Release" to true,
        "Enable-Native-Access" to "ALL-UNNAMED",
    )
    duplicatesStrategy = DuplicatesStrategy.EXCLUDE
    exclude("**/module-info.class", "META-INF/*.SF", "META-INF/*.RSA", "META-INF/INDEX.LIST")
    dependsOn(configurations.runtimeClasspath)
    from(sourceSets.main.map { it.output })
    from(zipTree(consoleLibrary.singleFile)) {
        include("**/marked.esm.js", "**/LICENSE")
        eachFile { path = if (name == "LICENSE") "META-INF/LICENSE-marked.txt" else "console/marked.js" }
        includeEmptyDirs = false
    }
    for (library in configurations.runtimeClasspath.get()) {
        from(zipTree(library)) {
            // Each library's licence and notice would otherwise hide the next one's.
            rename("(?i)^(LICENSE|NOTICE)(\\.\\w+)?$", "$1-${library.nameWithoutExtension}.txt")
        }
    }
}
