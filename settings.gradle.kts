rootProject.name = "headrace"

include("serving", "wlm")

dependencyResolutionManagement {
    repositories.mavenCentral()
}
