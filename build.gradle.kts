val testLibraries = listOf(libs.junit, libs.assertj)
val testLauncher = libs.junit.launcher

subprojects {
    apply(plugin = "java-library")
    apply(plugin = "checkstyle")

    configure<CheckstyleExtension> {
        toolVersion = "12.3.1" // The last that runs on Java 17.
        configDirectory = rootProject.file("gradle/checkstyle")
        maxWarnings = 0
    }

    dependencies {
        testLibraries.forEach { "testImplementation"(it) }
        "testRuntimeOnly"(testLauncher)
    }

    tasks.withType<JavaCompile> {
        options.release = 17
        options.encoding = "UTF-8"
        // Left out: -classfile is about annotations in our dependencies, and nothing here is serialised.
        options.compilerArgs.addAll(listOf("-Xlint:all,-classfile,-serial", "-Werror"))
    }

    tasks.withType<Test> {
        useJUnitPlatform()
        val samples = rootProject.file("tests/samples")
        inputs.dir(samples)
        systemProperty("samples", samples.path)
        systemProperty("msgpack.universal-buffer", "true")
        testLogging {
            events("passed", "failed")
            setExceptionFormat("full")
        }
    }
}
