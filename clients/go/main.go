// Streams an answer from a Cistern server, with nothing but its proto.
//
//	go generate && go mod tidy && go run . "What is the capital of France?"
package main

//go:generate protoc -I ../../proto cistern/v1/inference.proto --go_out=. --go_opt=module=example,Mcistern/v1/inference.proto=example/cisternv1 --go-grpc_out=. --go-grpc_opt=module=example,Mcistern/v1/inference.proto=example/cisternv1

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	pb "example/cisternv1"
)

func main() {
	address := flag.String("server", "127.0.0.1:50051", "HOST:PORT of the server's gRPC port")
	flag.Parse()
	if flag.NArg() != 1 {
		log.Fatal("give one question")
	}
	if err := ask(*address, flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func ask(address, question string) error {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()

	// Cancelling the context ends the request, and frees its memory on the server.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	chat := &pb.Chat{Messages: []*pb.ChatMessage{{Role: "user", Content: question}}}
	stream, err := pb.NewInferenceServiceClient(conn).Generate(ctx, &pb.GenerateRequest{
		Prompt:   &pb.GenerateRequest_Chat{Chat: chat},
		Sampling: &pb.SamplingParams{MaxTokens: proto.Int32(64), Temperature: proto.Float64(0)},
	})
	if err != nil {
		return err
	}
	for {
		part, err := stream.Recv()
		if err == io.EOF {
			fmt.Println()
			return nil
		}
		if err != nil {
			return err
		}
		fmt.Print(part.Text)
	}
}
