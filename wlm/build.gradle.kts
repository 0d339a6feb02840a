dependencies {
    api(libs.vertx.core)
    api(libs.jackson)
    api(libs.slf4j)
    implementation(libs.msgpack)
}
