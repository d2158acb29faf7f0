// The default numbers are hashes, some of the checkout's path, so two checkouts could build unlike bundles.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
