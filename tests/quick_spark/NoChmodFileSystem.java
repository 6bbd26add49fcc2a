import org.apache.hadoop.fs.LocalFileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.RawLocalFileSystem;
import org.apache.hadoop.fs.permission.FsPermission;

/** Without its native library, Hadoop starts a `chmod` process for each file and folder that it creates. */
public class NoChmodFileSystem extends LocalFileSystem {
    public NoChmodFileSystem() {
        super(new RawLocalFileSystem() {
            public void setPermission(Path path, FsPermission permission) {}
        });
    }
}
