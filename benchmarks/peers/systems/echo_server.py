"""A grpcio server that does nothing: it answers each request with the same few messages."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]

if __name__ == "__main__":
    responses = [bytes(int(sys.argv[1]))] * int(sys.argv[2])
    handler = grpc.stream_stream_rpc_method_handler(
        lambda requests, _: (response for _ in requests for response in responses)
    )
    once = grpc.unary_unary_rpc_method_handler(lambda *_: responses[0])
    server = grpc.server(
        ThreadPoolExecutor(1),
        [grpc.method_handlers_generic_handler("Echo", {"Answer": handler, "AnswerOnce": once})],
        options=OPTIONS,
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(None)
