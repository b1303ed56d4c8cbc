// Scores a request with the ONNX export of the model in docs/guides/first-model.md.

import ai.onnxruntime.OnnxTensor;
import ai.onnxruntime.OrtEnvironment;
import ai.onnxruntime.OrtException;
import ai.onnxruntime.OrtSession;

void main(String[] args) throws OrtException {
    var environment = OrtEnvironment.getEnvironment();
    try (var options = new OrtSession.SessionOptions()) {
        // A bidder scores many requests at once, so each uses only its caller's thread.
        options.setIntraOpNumThreads(1);
        // Create the session once. Any number of threads can call it.
        try (var session = environment.createSession(args[0], options)) {
            scoreRequest(environment, session);
        }
    }
}

void scoreRequest(OrtEnvironment environment, OrtSession session) throws OrtException {
    // Each raw column has one value for each row. A missing value is "" or NaN.
    String[] users = {"u2", "u2", "new-user"};
    double[] ages = {31, 31, Double.NaN};
    String[] items = {"i3", "i4", "i4"};
    String[] genres = {"Comedy", "Comedy|Drama", ""};

    try (var user = OnnxTensor.createTensor(environment, users);
            var age = OnnxTensor.createTensor(environment, ages);
            var item = OnnxTensor.createTensor(environment, items);
            var genre = OnnxTensor.createTensor(environment, genres);
            var result = session.run(
                    Map.of("user", user, "age", age, "item", item, "genres", genre))) {
        var probabilities = (float[]) result.get("probability").orElseThrow().getValue();
        for (int row = 0; row < items.length; row++) {
            IO.println(items[row] + " " + probabilities[row]);
        }
    }
}
