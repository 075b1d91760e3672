import com.amazonaws.auth.DefaultAWSCredentialsProviderChain;
import java.util.HashSet;
import java.util.Set;
import java.util.function.Supplier;
import software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider;
import software.amazon.awssdk.regions.providers.DefaultAwsRegionProviderChain;

/** Java's SDKs with their default chains. */
public final class Client {
  private Client() {}

  /** Prints the region and each new key, and ends after the second. */
  @SuppressWarnings("deprecation") // Version 1 has ended, and is still in use.
  public static void main(String[] args) throws InterruptedException {
    if (args[0].equals("v1")) {
      var chain = DefaultAWSCredentialsProviderChain.getInstance();
      var region = new com.amazonaws.regions.DefaultAwsRegionProviderChain().getRegion();
      watch(region, () -> chain.getCredentials().getAWSAccessKeyId());
    } else {
      var chain = DefaultCredentialsProvider.builder().build();
      var region = new DefaultAwsRegionProviderChain().getRegion().id();
      watch(region, () -> chain.resolveCredentials().accessKeyId());
    }
  }

  private static void watch(String region, Supplier<String> key) throws InterruptedException {
    Set<String> seen = new HashSet<>();
    for (int second = 0; second < 720 && seen.size() < 2; second++) {
      String id = key.get();
      if (seen.add(id)) {
        System.out.println(region + " " + id);
      }
      Thread.sleep(1000);
    }
  }
}
