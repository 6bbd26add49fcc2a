import java.io.FileReader;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.server.ServerConnector;

/** Serves a JDBC catalog through Iceberg's own REST servlet. Arguments: a port and a properties file. */
public class CatalogService {
  public static void main(String[] arguments) throws Exception {
    Server server = new Server();
    ServerConnector loopback = new ServerConnector(server);
    loopback.setHost("127.0.0.1");
    loopback.setPort(Integer.parseInt(arguments[0]));
    server.addConnector(loopback);

    ServletContextHandler routes = new ServletContextHandler("/");
    routes.addServlet(new RESTCatalogServlet(new RESTCatalogAdapter(catalog(arguments[1]))), "/*");
    server.setHandler(routes);
    server.start();
    server.join();
  }

  private static JdbcCatalog catalog(String propertiesFile) throws Exception {
    Properties file = new Properties();
    try (FileReader reader = new FileReader(propertiesFile)) {
      file.load(reader);
    }
    Map<String, String> properties = new HashMap<>();
    file.stringPropertyNames().forEach(key -> properties.put(key, file.getProperty(key)));

    JdbcCatalog catalog = new JdbcCatalog();
    catalog.setConf(new Configuration());
    catalog.initialize("service", properties);
    return catalog;
  }
}
