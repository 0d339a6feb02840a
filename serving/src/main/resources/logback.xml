<configuration>
  <appender name="stderr" class="ch.qos.logback.core.ConsoleAppender">
    <target>System.err</target>
    <encoder class="ch.qos.logback.core.encoder.LayoutWrappingEncoder">
      <layout class="headrace.serving.telemetry.LogLayout"/>
    </encoder>
  </appender>
  <logger name="headrace" level="${HEADRACE_LOG_LEVEL:-INFO}"/>
  <root level="WARN">
    <appender-ref ref="stderr"/>
  </root>
</configuration>
