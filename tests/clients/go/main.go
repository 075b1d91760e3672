// Go's SDKs with their default chains. It prints the region and each new key, and ends after the second.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go/aws/ec2metadata"
	"github.com/aws/aws-sdk-go/aws/session"
	minio "github.com/minio/minio-go/v7/pkg/credentials"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func client(name string) (region string, key func() string) {
	switch name {
	case "v1":
		v1 := must(session.NewSession())
		return must(ec2metadata.New(v1).Region()), func() string { return must(v1.Config.Credentials.Get()).AccessKeyID }
	case "v2":
		ctx := context.Background()
		v2 := must(config.LoadDefaultConfig(ctx, config.WithEC2IMDSRegion()))
		return v2.Region, func() string { return must(v2.Credentials.Retrieve(ctx)).AccessKeyID }
	default:
		iam := minio.NewIAM("")
		return "none", func() string { return must(iam.GetWithContext(nil)).AccessKeyID }
	}
}

func main() {
	region, key := client(os.Args[1])
	seen := map[string]bool{}
	for second := 0; second < 720 && len(seen) < 2; second++ {
		if id := key(); !seen[id] {
			seen[id] = true
			fmt.Println(region, id)
		}
		time.Sleep(time.Second)
	}
}
