<ivysettings>
  <!-- Maven Central alone: Spark's default chain also asks a second repository and Maven's local cache. -->
  <settings defaultResolver="central"/>
  <resolvers>
    <ibiblio name="central" m2compatible="true"/>
  </resolvers>
</ivysettings>
