<configuration>
  <appender name="stderr" class="ch.qos.logback.core.ConsoleAppender">
    <target>System.err</target>
    <encoder>
      <!-- The workers write the same format to the same stream. -->
      <pattern>%d{yyyy-MM-dd HH:mm:ss} %-5level %msg%n</pattern>
    </encoder>
  </appender>
  <logger name="headrace" level="INFO"/>
  <root level="WARN">
    <appender-ref ref="stderr"/>
  </root>
</configuration>
